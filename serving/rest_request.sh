#!/bin/sh
# Usage: rest_request.sh HOST:PORT PICTURE
# Asks TF Serving, or `keras-advdetect serve --rest-port`, about one picture file.
set -eu
printf '{"signature_name": "pictures", "instances": [{"b64": "%s"}]}' "$(base64 < "$2" | tr -d '\n')" |
  curl --silent --show-error --fail-with-body --data @- "http://$1/v1/models/guard:predict"
