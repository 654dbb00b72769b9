"""`bellmax export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from bellmax.cli.options import SavedRun, make_path_option


def export(
    run: SavedRun,
    onnx: Annotated[Path, make_path_option("FILE", "The file to write.")],
    masks: Annotated[
        bool | None, Option("--masks/--no-masks", help="Take action masks as an input. [default: as in training]")
    ] = None,
) -> None:
    """Write a trained agent as an ONNX model, which runs without JAX."""
    from bellmax.checkpoints.settings_file import read_run_settings
    from bellmax.cli.saved_models import load_model
    from bellmax.export.onnx_file import export_onnx

    model, metadata = load_model(run)
    settings = read_run_settings(run)
    export_onnx(model, onnx, masks=masks, env=settings.get("env"), env_kwargs=settings.get("env_kwargs"))
    print(f"Wrote {onnx}, and checked it against the agent.")
    if masks is None and "masked" not in metadata and getattr(model, "use_action_masks", False):
        print("This model's file does not record whether its env has action masks. If so, export with --masks.")
