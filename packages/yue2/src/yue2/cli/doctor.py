"""The subcommand that reports on the installation."""

import platform
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import oobleck_vae
import yue2
from yue2.cli.options import ModelOptions
from yue2.config import RELEASED
from yue2.protocol import SongRequest
from yue2_base import NANO, commands
from yue2_base.files import write_json

DEPENDENCIES = ("torch", "numpy", "safetensors", "huggingface_hub", "tiktoken", "einops", "av", "filelock")


def report_installation(
    verify_hashes: Annotated[bool, Option("--verify-hashes", help="Also download and verify the weights.")] = False,
    output: Annotated[Path | None, Option(help="Also write the report to this file.")] = None,
    *,
    model_options: ModelOptions,
) -> None:
    """Report on the libraries and devices. The exit status is 1 if a library is missing."""
    model_options.load_generation_config()  # Validates --config.
    if output:
        commands.check_output(output, overwrite=True)
    vae = model_options.vae or (NANO if model_options.model == NANO else "standard")
    report = _build_report(model_options.model or RELEASED, oobleck_vae.RELEASED.get(vae, vae))
    if verify_hashes and report["dependencies_ready"]:
        weights = model_options.load_pipeline().weights
        report["weights"] = {"model": weights["mot"], "vae": weights["vae"]}
    if output:
        write_json(output, report)
    commands.print_result(report)
    if not report["dependencies_ready"]:
        raise Exit(1)


def _build_report(model: str, vae: str) -> dict[str, Any]:
    versions = {
        "python": platform.python_version(),
        "yue2": yue2.__version__,
        **{name: _get_module_version(name) for name in DEPENDENCIES},
    }
    has_torch = versions["torch"] is not None
    default_request = SongRequest("", "")
    return {
        "dependencies_ready": all(versions.values()),
        "versions": versions,
        "cuda": _list_cuda_devices() if has_torch else [],
        "mps_available": has_torch and import_module("torch").backends.mps.is_available(),
        "model": model,
        "vae": vae,
        "default_cot": default_request.cot,
        "default_cfg": default_request.guidance,
        "validated": False,
        "note": "No song was generated. --verify-hashes also downloads and verifies the weights.",
    }


def _list_cuda_devices() -> list[dict[str, Any]]:
    import torch

    from yue2_base.devices import usable_cards

    devices = [torch.cuda.get_device_properties(index) for index in range(usable_cards())]
    return [
        {
            "id": index,
            "name": device.name,
            "memory_gib": device.total_memory / 2**30,
            "compute_capability": [device.major, device.minor],
        }
        for index, device in enumerate(devices)
    ]


def _get_module_version(name: str) -> str | None:
    """Return the version of a module, or None if it cannot be imported."""
    with suppress(ImportError, OSError):
        return str(import_module(name).__version__)
    return None
