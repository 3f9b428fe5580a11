"""Selects the values of a kernel's tuned parameters, and makes those parameters optional for callers."""

import inspect
import itertools
import json
from collections.abc import Collection, Iterable, Sequence

from pallas_aot.compiler.manifest.model import KernelSpec, Manifest
from pallas_aot.compiler.manifest.tuned_file import SelectedConfig, format_tuning_config
from pallas_aot.compiler.manifest.types import TuningConfig
from pallas_aot.compiler.protocol import Job, KernelInfo, KernelTarget
from pallas_aot.payloads.formatting import format_suggestion, quote_name
from pallas_aot.payloads.parameters import Parameter, ParameterList
from pallas_aot.payloads.serialization import encode_json
from pallas_aot.payloads.signatures import Signature
from pallas_aot.payloads.targets import CPU, Target
from pallas_aot.stock import KERNELS


class KernelTuning:
    """The candidate and selected tuning configs of one kernel on one target.

    Each `key` argument is the signature key of a call, without the values that tuning supplies.

    Attributes:
        parameters: The kernel's parameters as callers see them, with the tuned ones optional.
        entries: The tuned file's entries for this kernel and target, by signature key.
    """

    def __init__(
        self,
        manifest: Manifest,
        kernel: KernelSpec,
        target: Target,
        kernel_info: KernelInfo,
        *,
        will_tune: bool = False,
    ) -> None:
        # The JSON round trip converts tuples to lists, as in static values.
        stock_candidates: list[TuningConfig] = json.loads(encode_json(kernel_info.candidates))
        candidates = stock_candidates if kernel.candidates is None else kernel.candidates
        self._candidates: Sequence[TuningConfig] = candidates or [{}]
        self._tuned_names = {name for config in self._candidates for name in config}
        self._function_parameters = ParameterList(kernel_info.parameters)
        is_tuned = will_tune or any(name == kernel.name and selected for (_, name), selected in manifest.tuned.items())
        # Once a kernel is tuned, omitting a parameter no longer selects the function's default. So a call that passes
        # the default explicitly gets a separate signature.
        self.parameters = make_tuned_parameters_optional(
            kernel_info.parameters, self._tuned_names if is_tuned else {*self._candidates[0]}
        )
        public_parameters = ParameterList(self.parameters)

        def get_entries(target: Target) -> dict[str, SelectedConfig]:
            selected_configs = manifest.tuned.get((target, kernel.name), ())
            _report_unknown_parameters(selected_configs, public_parameters)
            return {
                public_parameters.canonicalize_signature(selected.signature).key: selected
                for selected in selected_configs
            }

        self.entries = get_entries(target)
        # The cpu target runs the payloads of the TPU target `cpu_model`, so configs tuned for that take precedence.
        self._cpu_model_entries = get_entries(manifest.cpu_model) if target == CPU else {}

    def get_candidates(self, key: str) -> list[TuningConfig]:
        """Return the distinct candidate configs for a call, without the parameters that the call sets itself."""
        signature = Signature.from_key(key)
        unset_names = self._tuned_names - signature.static.keys() - signature.args.keys()
        configs = [
            {name: value for name, value in candidate.items() if name in unset_names} for candidate in self._candidates
        ]
        return list({_serialize_config(config): config for config in configs}.values())

    def has_valid_entry(self, key: str) -> bool:
        """Return whether the tuned file has a config for this target and call that is still a candidate."""
        return key in self.entries and self._is_candidate(key, self.entries[key].choice)

    def has_cpu_model_entry(self, key: str) -> bool:
        """Return whether this is the cpu target, and the tuned file has a config for the call on its TPU model."""
        return key in self._cpu_model_entries

    def apply_config(self, key: str, config: TuningConfig | None = None) -> str:
        """Return `key` with the values of `config`, which defaults to the selected config or the first candidate."""
        if config is None:
            config = self._select_config(key)
        if not config:
            return key
        args, static = Signature.from_key(key)
        return self._function_parameters.canonicalize_signature(Signature(args, {**static, **config})).key

    def _select_config(self, key: str) -> TuningConfig:
        selected = self._cpu_model_entries.get(key) or self.entries.get(key)
        if selected is None:
            # If the first candidate config is empty, skip `get_candidates`, which would parse the signature key.
            return self.get_candidates(key)[0] if self._candidates[0] else {}
        if selected.node and not self._is_candidate(key, selected.choice):
            selected.node.get_child("choice").report_error(
                f"{format_tuning_config(selected.choice)} is no longer a candidate. Run `pallas-aot tune` again on "
                "this target's device, or remove this choice from the tuned file."
            )
        return selected.choice

    def _is_candidate(self, key: str, config: TuningConfig) -> bool:
        return _serialize_config(config) in map(_serialize_config, self.get_candidates(key))


class TuningTable:
    """The `KernelTuning` of each kernel and target that has been inspected."""

    def __init__(self, manifest: Manifest, *, will_tune: bool) -> None:
        self._manifest = manifest
        self._will_tune = will_tune
        self.kernel_tunings: dict[KernelTarget, KernelTuning] = {}
        _report_unknown_kernels(manifest)

    def add_kernel(self, kernel_target: KernelTarget, kernel_info: KernelInfo) -> KernelInfo:
        """Register a kernel on a target, and return its `KernelInfo` with the tuned parameters made optional."""
        kernel = self._manifest.kernels[kernel_target.kernel]
        tuning = KernelTuning(self._manifest, kernel, kernel_target.target, kernel_info, will_tune=self._will_tune)
        self.kernel_tunings[kernel_target] = tuning
        return kernel_info._replace(parameters=tuning.parameters)

    def apply_configs(self, jobs: Iterable[Job]) -> dict[Job, Job]:
        """Map each job to a job whose key sets the tuned parameters. Raise ManifestError for an outdated config."""
        configured_jobs = {}
        for job in jobs:
            tuning = self.kernel_tunings.get(job.kernel_target)
            configured_jobs[job] = job._replace(key=tuning.apply_config(job.key)) if tuning else job
        self._manifest.raise_diagnostics()
        return configured_jobs


def may_have_tuned_parameters(manifest: Manifest, kernel_target: KernelTarget) -> bool:
    """Return whether `TuningTable.apply_configs` may change the kernel's keys, without importing the kernel."""
    kernel = manifest.kernels[kernel_target.kernel]
    return bool(kernel.candidates or kernel.stock or (kernel_target.target, kernel.name) in manifest.tuned)


def _report_unknown_kernels(manifest: Manifest) -> None:
    """Report each kernel of the tuned file that no build can use. A build on a miss can use any stock kernel."""
    for (_, name), entries in manifest.tuned.items():
        if name not in manifest.kernels and name not in KERNELS and entries and (node := entries[0].kernel_node):
            hint = format_suggestion(name, manifest.kernels)
            node.report_error(
                f"The manifest has no kernel {quote_name(name)}. {hint} Rename or remove its entries.", at_key=True
            )


def _report_unknown_parameters(entries: Iterable[SelectedConfig], parameters: ParameterList) -> None:
    """Report each argument name in the signatures of `entries` that is not one of `parameters`."""
    if parameters.has_var_keyword:
        return
    signature_nodes = [entry.node.get_child("signature") for entry in entries if entry.node]
    for signature_node, key in itertools.product(signature_nodes, ("args", "static")):
        for name, node in signature_node.get_child(key).iter_entries():
            if name not in parameters.names:
                hint = f"{format_suggestion(name, parameters.names)} Rename it, or remove the entry."
                node.report_error(f"The function has no parameter {quote_name(name)}. {hint}", at_key=True)


def _serialize_config(config: TuningConfig) -> str:
    return json.dumps(sorted(config.items()))


def make_tuned_parameters_optional(
    parameters: tuple[Parameter, ...], tuned_names: Collection[str]
) -> tuple[Parameter, ...]:
    """Return `parameters` with the names in `tuned_names` made optional.

    A tuned parameter that precedes a required positional parameter, or `*args`, becomes keyword-only.
    """
    result: list[Parameter] = []
    precedes_required = False
    for parameter in reversed(parameters):
        is_positional = parameter.kind.startswith("POSITIONAL")
        if parameter.name in tuned_names and not (parameter.knows_default and parameter.default is None):
            kind = "KEYWORD_ONLY" if precedes_required and is_positional else parameter.kind
            parameter = Parameter(parameter.name, kind, is_optional=True)
        precedes_required |= parameter.kind == "VAR_POSITIONAL" or (is_positional and not parameter.is_optional)
        result.insert(0, parameter)
    return tuple(sorted(result, key=lambda parameter: getattr(inspect.Parameter, parameter.kind)))
