"""The manifest's schema as pydantic models, for validation and for `pallas-aot schema`.

The class docstrings and field descriptions appear in the JSON Schema, and so in editors and in the manifest reference.

A nested value is marked `SkipValidation`. The loader validates it separately, so that an error in one kernel or
signature does not prevent the others from being checked against their functions.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SkipValidation, WrapValidator

from pallas_aot.compiler.manifest.types import DEFAULT_CPU_MODE, DEFAULT_REGISTRY, IGNORED_KEY_PREFIX, CpuMode
from pallas_aot.payloads.serialization import Json

_CASE_INSENSITIVE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
# pydantic 2.7 cannot generate the JSON Schema of `SkipValidation[Model]`. This annotation has the same effect.
_SKIP_VALIDATION = WrapValidator(lambda value, validate: value)
_Text = str | float  # A string, or an unquoted number that is read as its source text, such as the version 2.10.
_Texts = list[_Text] | _Text
_Precision = Literal["default", "high", "highest", "bfloat16", "tensorfloat32", "float32"]


class _StrictModel(BaseModel):
    """A model that converts no types and accepts no unknown keys."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)


class Range(_StrictModel):
    """An increasing sequence of integers. Exactly one of `times` and `step` is required."""

    start: int = Field(alias="from", description="The first value.")
    to: int = Field(description="The inclusive upper bound. It is a value only if the sequence reaches it exactly.")
    times: int | None = Field(None, ge=2, description="The factor between consecutive values.")
    step: int | None = Field(None, ge=1, description="The difference between consecutive values.")


_Axes = dict[str, SkipValidation[Range | Any]]


class SignatureEntry(_StrictModel):
    """One call to build, or one call for each combination of the values in `matrix`."""

    matrix: _Axes | None = Field(
        None,
        description="Variables by name, each with a value, a list of values or a range. A shape refers to a variable "
        "as `name`, and a static value as `$name`.",
    )
    exclude: SkipValidation[list[dict[str, Any]] | dict[str, Any] | None] = Field(
        None,
        description="The matrix combinations to omit. Each item maps variable names to a value or a list of values.",
    )
    args: dict[str, Any] | None = Field(
        None,
        description="The tensor arguments by parameter name. Each is a type such as `bf16[8, 128]`, null, or a list "
        "or mapping of those.",
    )
    static: dict[str, Any] | None = Field(
        None,
        description="The compile-time constant arguments by parameter name. Each is null, a bool, a number, a string, "
        "a list, `{dtype: bf16}`, `{mesh: {data: 2}}` or `$name`.",
    )


class KernelEntry(_StrictModel):
    """A JAX function and the calls to build for it."""

    function: str = Field(description="The JAX function to build, as `module:name` or `path/to/file.py:name`.")
    signatures: SkipValidation[list[SignatureEntry] | SignatureEntry | None] = Field(
        None, description="The calls to build: the shapes, dtypes and static values of their arguments."
    )
    grad: _Texts | None = Field(None, description="The names of the tensor arguments to build a backward pass for.")
    precision: Annotated[_Precision, _CASE_INSENSITIVE] | None = Field(
        None, description="JAX's default matmul precision while the kernel is traced."
    )
    reference: str | None = Field(
        None,
        description="A function with the same parameters and outputs, whose results the numeric checks expect. It is "
        "specified like `function`.",
    )
    sample: str | None = Field(
        None,
        description="A function that returns valid inputs for the numeric checks of a signature. It is specified like "
        "`function`.",
    )
    tolerance: float | None = Field(
        None,
        ge=0,
        allow_inf_nan=False,
        description="The relative error that the numeric checks allow in every output and gradient. The default "
        "depends on the dtype.",
    )
    partial_outputs: bool | None = Field(
        None,
        description="True if the kernel leaves part of an output unwritten on purpose. Otherwise that fails "
        "`verify --run`.",
    )
    tune: _Axes | None = Field(
        None,
        description="The static parameters that callers omit, each with a list or range of candidate values for "
        "`pallas-aot tune`.",
    )
    cpu: Annotated[CpuMode, _CASE_INSENSITIVE] = Field(
        DEFAULT_CPU_MODE,
        description="What the cpu target runs: a translation of the TPU payload (`payload`), the `reference` function "
        "(`reference`), or nothing (`skip`).",
    )


class TunedEntry(_StrictModel):
    """The result of `pallas-aot tune` for one signature."""

    signature: Annotated[SignatureEntry, _SKIP_VALIDATION] = Field(
        description="The call, without the tuned parameters."
    )
    choice: dict[str, Any] = Field(description="The selected value of each tuned parameter.")


class TpuTarget(_StrictModel):
    """TPU generations with one libtpu build. It requires `torch_xla`, `libtpu`, or `torch_tpu` with `libtpu`."""

    tpu: _Texts | None = Field(
        description="The TPU generations: v4, v5e, v5p, v6e, v7x, v8i or v8t, or an alias such as `v5litepod`."
    )
    torch_xla: _Text | None = Field(None, description="A torch_xla release. It selects the libtpu that it pins.")
    torch_tpu: _Text | None = Field(
        None, description="A torch_tpu release. torch_tpu pins no libtpu, so `libtpu` is required too."
    )
    libtpu: _Text | None = Field(None, description="A libtpu version, such as `0.0.21`.")


class NoDeps(_StrictModel):
    """An item of `builder` whose packages are installed without their dependencies."""

    no_deps: _Texts | None = Field(description="The pip requirements or local paths to install without dependencies.")


class ManifestFile(_StrictModel):
    """A pallas-aot manifest. Keys that start with `x-` are ignored, and can define YAML anchors."""

    model_config = ConfigDict(json_schema_extra={"patternProperties": {f"^{IGNORED_KEY_PREFIX}": {}}})

    registry: _Text = Field(DEFAULT_REGISTRY, description="The output directory, relative to the manifest.")
    builder: SkipValidation[list[str | NoDeps] | str | NoDeps | None] = Field(
        None,
        description="The packages that kernel code imports, as pip requirements or as relative paths of wheels and "
        "project directories. uv installs them in the cache, and the lockfile records their versions.",
    )
    targets: SkipValidation[list[TpuTarget | Literal["cpu", "CPU"]] | TpuTarget | Literal["cpu", "CPU"]] = Field(
        description="The targets to build every kernel for. Each is `cpu`, or TPU generations with a libtpu build."
    )
    env: SkipValidation[dict[str, _Text | bool] | _Texts | None] = Field(
        None,
        description="The only environment variables that kernel code sees. A mapping sets their values, and a list "
        "of names copies them from the environment of the build.",
    )
    kernels: dict[str, Annotated[KernelEntry, _SKIP_VALIDATION]] | None = Field(
        None, description="The kernels, by the name under which they are loaded."
    )


def make_json_schema() -> Json:
    """Return the JSON Schema of a manifest."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **ManifestFile.model_json_schema()}
