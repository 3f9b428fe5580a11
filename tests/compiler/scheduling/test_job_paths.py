"""Tests of the paths that `build --dump-ir` and `verify --save-failures` write to."""

from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from pallas_aot.compiler.protocol import Job
from pallas_aot.compiler.scheduling.job_paths import get_job_path
from pallas_aot.payloads.targets import CPU

ROOT = Path("/dumps")
KEY = '[{"x":"f32[8]"},{}]'
MAX_FILE_NAME_BYTES = 255
KERNEL_NAMES = st.text(min_size=1, max_size=200) | st.text("a./_", min_size=1, max_size=4)


@given(KERNEL_NAMES)
@example("..")
@example("/etc")
@example("\N{SNOWMAN}" * 200)
def test_job_path_has_one_valid_component_for_any_kernel_name(name):
    kernel_part, _target_part, _signature_part = get_job_path(ROOT, Job(name, CPU, KEY)).relative_to(ROOT).parts

    assert not kernel_part.startswith(".")
    assert len(kernel_part.encode()) <= MAX_FILE_NAME_BYTES


@given(st.sets(KERNEL_NAMES))
def test_job_path_differs_for_each_kernel_name(names):
    assert len({get_job_path(ROOT, Job(name, CPU, KEY)) for name in names}) == len(names)
