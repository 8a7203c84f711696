"""Compile the pipeline for Vertex AI Pipelines. Arguments after the known ones go to Beam."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from kfp.pipeline_spec import pipeline_spec_pb2
from options import LOCAL_BEAM, add_options, components
from tfx import v1 as tfx


def dataflow_arguments(image: str, gpu: str) -> list[str]:
    """Without these, Dataflow's workers would have neither this package nor a GPU."""
    accelerator = f"type:{gpu.lower().replace('_', '-')};count:1;install-nvidia-driver"
    return [
        f"--sdk_container_image={image}",
        f"--dataflow_service_options=worker_accelerator={accelerator}",
        "--experiments=no_use_multiple_sdk_containers",  # TensorFlow takes all of a GPU's memory in one process
        "--disk_size_gb=100",  # for the image, with its CUDA libraries
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True, help="a .keras file, or resnet18, capsnet or cnn_r to train one")
    parser.add_argument("--data", required=True, help="TFRecords in a bucket, or a TFDS name")
    parser.add_argument("--root", required=True, help="a bucket's folder for the artifacts and the pushed guard")
    parser.add_argument("--image", required=True, help="a container image built from pipelines/Dockerfile")
    parser.add_argument("--gpu", default="NVIDIA_TESLA_T4", help="(default: %(default)s)")
    parser.add_argument("--output", type=Path, default="guard-pipeline.json", help="(default: %(default)s)")
    add_options(parser)
    args, beam_args = parser.parse_known_args(argv)

    steps = components(args, f"{args.root}/serving_model", vertex=True)
    if any("dataflowrunner" in each.lower() for each in beam_args):
        beam_args = [*dataflow_arguments(args.image, args.gpu), *beam_args]
    steps["attack"].with_beam_pipeline_args(beam_args or LOCAL_BEAM)

    on_gpu = [steps["fit"], steps["evaluate"]]
    if isinstance(steps["classifier"], tfx.components.Trainer):
        on_gpu.append(steps["classifier"])
    if not beam_args:  # on a cluster, it is Beam's workers that need the GPUs
        on_gpu.append(steps["attack"])
    resources = pipeline_spec_pb2.PipelineDeploymentConfig.PipelineContainerSpec.ResourceSpec
    for step in on_gpu:
        step.with_platform_config(resources(cpu_limit=8, memory_limit=32, accelerator={"type": args.gpu, "count": 1}))

    pipeline = tfx.dsl.Pipeline("guard", args.root, components=list(steps.values()), enable_cache=True)
    config = tfx.orchestration.experimental.KubeflowV2DagRunnerConfig(default_image=args.image)
    tfx.orchestration.experimental.KubeflowV2DagRunner(config, str(args.output.parent), args.output.name).run(pipeline)
    print(args.output)


if __name__ == "__main__":
    main()
