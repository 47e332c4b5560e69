"""Reads a file of rows as the model's training read its own, and checks that it fits."""

from collections.abc import Sequence
from pathlib import Path

from trainport.data_resources import MAX_PROMPTS
from trainport.language import ChatInputs
from trainport.manifest import Manifest, ReadOptions
from trainport.metadata import (
    ArrayInputs,
    CategoryFeature,
    CustomInputs,
    ModelMetadata,
    RatingInputs,
    TableInputs,
)
from trainport.refusal import Refusal, suggest
from trainport_service.data.reading import read_file
from trainport_service.errors import quoted
from trainport_service.ingest import IngestRequest

MAX_FILE_ROWS = 10_000_000

_KINDS = {
    "table": "a table",
    "images": "an image, or a zip or tar of images",
    "arrays": "an .npz with the array x",
}


async def read_rows(
    source: Path, filename: str, options: ReadOptions, metadata: ModelMetadata, keep: Sequence[str]
) -> Manifest:
    """Write the stored form next to `source`."""
    manifest = await read_file(reading_for(source, filename, options, metadata))
    check_fit(manifest, metadata, keep)
    return manifest


def check_fit(manifest: Manifest, metadata: ModelMetadata, keep: Sequence[str]) -> None:
    _check_kind(manifest, metadata)
    _check_columns(manifest, metadata, keep)


def reading_for(
    source: Path, filename: str, options: ReadOptions, metadata: ModelMetadata
) -> IngestRequest:
    given = {name: getattr(options, name) for name in ReadOptions.model_fields}
    prompt_column = metadata.inputs.column if isinstance(metadata.inputs, ChatInputs) else None
    return IngestRequest(
        source=source,
        filename=filename,
        output=source.parent,
        options=ReadOptions.model_validate(given | {"types": options.types | metadata.columns}),
        purpose="prediction",
        column_names=[prompt_column] if prompt_column else list(metadata.columns),
        prompt_column=prompt_column,
        categories=_categories(metadata),
        spellings=metadata.spellings,
    )


def _categories(metadata: ModelMetadata) -> dict[str, list[str]]:
    match metadata.inputs:
        case TableInputs(features=features):
            return {
                feature.name: [value for value in feature.values if value is not None]
                for feature in features
                if isinstance(feature, CategoryFeature)
            }
        case RatingInputs() as ratings:
            return {ratings.user_column: ratings.users, ratings.item_column: ratings.items}
    return {}


def _check_kind(manifest: Manifest, metadata: ModelMetadata) -> None:
    wanted = metadata.inputs.kind if metadata.inputs.kind in _KINDS else "table"
    if isinstance(metadata.inputs, CustomInputs):
        if metadata.inputs.form != "tensor":
            raise Refusal("file", "This model has several inputs. Send them as JSON `inputs`.")
        wanted = "arrays"
    if manifest.kind != wanted:
        raise Refusal(
            "file", f"It was read as {manifest.kind}. For this model, send {_KINDS[wanted]}."
        )
    most = MAX_PROMPTS if isinstance(metadata.inputs, ChatInputs) else MAX_FILE_ROWS
    if manifest.rows > most:
        raise Refusal("file", f"It has more than {most:,} rows. Send it in parts.")
    if manifest.arrays and isinstance(metadata.inputs, ArrayInputs):
        shape = manifest.arrays.x_shape[1:]
        if shape != metadata.inputs.shape:
            raise Refusal(
                "file", f"Each row of x has the shape {shape}. Give it {metadata.inputs.shape}."
            )


def _check_columns(manifest: Manifest, metadata: ModelMetadata, keep: Sequence[str]) -> None:
    present = dict.fromkeys(column.name for column in manifest.columns)
    if absent := [name for name in metadata.columns if name not in present]:
        spare = [name for name in present if name not in metadata.columns]
        nearest = suggest(absent[0], spare)
        advice = "Add it; a missing value is null or an empty cell."
        if nearest.startswith("Did you mean "):
            advice = f"Is it the one called {nearest.removeprefix('Did you mean ')} Rename that."
        if others := absent[1:]:
            more = f" and {len(others) - 10} more" if len(others) > 10 else ""
            advice += f" Also missing: {', '.join(map(quoted, others[:10]))}{more}."
        raise Refusal("file", f"The model needs the column {quoted(absent[0])}. {advice}")
    for name in keep:
        if name not in present:
            advice = suggest(name, present) if present else "Only tables have any. Remove `keep`."
            raise Refusal("keep", f"There is no column {quoted(name)}. {advice}")
