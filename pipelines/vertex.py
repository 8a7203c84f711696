"""Compile the pipeline for Kubeflow Pipelines v2 or Vertex AI. Arguments after the known ones go to Beam."""

import argparse
from pathlib import Path

from kfp.pipeline_spec import pipeline_spec_pb2
from tfx import v1 as tfx

from keras_advdetect.tfx import Settings, classifier_components, guard_components


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True, help="a .keras file, or resnet18, capsnet or cnn_r to train one")
    parser.add_argument("--data", required=True, help="TFRecords in a bucket, or a TFDS name")
    parser.add_argument("--root", required=True, help="a bucket's folder for the artifacts and the pushed guard")
    parser.add_argument("--image", required=True, help="a container image with keras-advdetect[tfx] installed")
    parser.add_argument("--shape", type=int, nargs=3, metavar=("H", "W", "C"))
    parser.add_argument("--gpu", default="NVIDIA_TESLA_T4")
    parser.add_argument("--output", type=Path, default="guard-pipeline.json")
    args, beam_args = parser.parse_known_args()

    examples, classifier, split = classifier_components(args.data, args.model, args.shape)
    channels = examples.outputs["examples"], classifier.outputs["model"]
    steps = guard_components(*channels, f"{args.root}/serving_model", Settings(), split, kubeflow=True)
    steps["attack"].with_beam_pipeline_args(beam_args or ["--runner=FnApiRunner", "--sdk_container_image=unused"])

    resources = pipeline_spec_pb2.PipelineDeploymentConfig.PipelineContainerSpec.ResourceSpec
    gpu = resources(cpu_limit=8, memory_limit=32, accelerator={"type": args.gpu, "count": 1})
    on_gpu = [steps["fit"], steps["evaluate"]]
    on_gpu += [classifier] * isinstance(classifier, tfx.components.Trainer)
    on_gpu += [steps["attack"]] * (not beam_args)  # on a cluster it is Beam's workers that need them
    for step in on_gpu:
        step.with_platform_config(gpu)

    pipeline = tfx.dsl.Pipeline(
        "guard", args.root, components=[examples, classifier, *steps.values()], enable_cache=True
    )
    config = tfx.orchestration.experimental.KubeflowV2DagRunnerConfig(default_image=args.image)
    tfx.orchestration.experimental.KubeflowV2DagRunner(config, str(args.output.parent), args.output.name).run(pipeline)
    print(args.output)


if __name__ == "__main__":
    main()
