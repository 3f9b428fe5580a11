"""Barriers with different tags never share a `collective_id`."""

import json

import pytest
from support import NEWEST_JAX, Project, format_tpu_target, get_builder_python, requires_backend

import pallas_aot
from pallas_aot.payloads.barriers import FIRST_DERIVED_ID, derive_collective_id

SOURCE = """
    import jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def synchronize(x, tag=None, collective_id=None, is_automatic=False):
        def body(x, output):
            barrier = pltpu.get_barrier_semaphore(object() if tag == "object" else tag)
            pl.semaphore_signal(barrier)
            pl.semaphore_wait(barrier)
            output[...] = x[...]
        jax.config.update("jax_pallas_auto_assign_collective_ids", "yes" if is_automatic else "no")
        parameters = pltpu.CompilerParams(collective_id=collective_id)
        return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), compiler_params=parameters)(x)
"""


def find_colliding_tags():
    tags_by_id = {}
    for tag in map("tag{}".format, range(10**6)):
        other_tag = tags_by_id.setdefault(derive_collective_id(f"tag {tag!r}"), tag)
        if other_tag != tag:
            return other_tag, tag
    raise AssertionError("A million 30-bit ids have no collision.")


COLLECTIVE_ID_OF_TAG_A = 1701612677
COLLIDING_TAGS = find_colliding_tags()
# Each kernel's name maps to its row count and its static values.
KERNELS = {
    "a": (8, {"tag": "a"}),
    "a_with_other_shape": (16, {"tag": "a"}),
    "b": (8, {"tag": "b"}),
    "zero": (8, {"tag": 0}),
    "explicit": (8, {"collective_id": 0}),
    "automatic": (8, {"is_automatic": True}),
    "automatic_with_other_shape": (16, {"is_automatic": True}),
    "first_colliding": (8, {"tag": COLLIDING_TAGS[0]}),
    "second_colliding": (8, {"tag": COLLIDING_TAGS[1]}),
}


def build_kernels(project, kernels, **options):
    entries = {
        name: {"function": "k:synchronize", "signatures": {"args": {"x": f"f32[{row_count}, 128]"}, "static": static}}
        for name, (row_count, static) in kernels.items()
    }
    project.write("k.py", SOURCE).write(
        "kernels.yaml", f"targets: [{format_tpu_target('v6e')}]\nkernels: {json.dumps(entries)}"
    )
    return project.build("--python", get_builder_python(NEWEST_JAX), **options)


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("barriers"))
    build_kernels(project, KERNELS)
    return project


@pytest.fixture(scope="module")
def collective_ids(built_project):
    names = [name for name in KERNELS if not name.endswith("_colliding")]
    payloads = {name: built_project.run_cli("inspect", name, "--payload").stdout for name in names}
    return {name: json.loads(payload)["custom_call_config"]["collective_id"] for name, payload in payloads.items()}


def test_equal_tags_share_collective_id(collective_ids):
    assert collective_ids["a"] == collective_ids["a_with_other_shape"]


def test_different_barriers_have_different_collective_ids(collective_ids):
    distinct_ids = [value for name, value in collective_ids.items() if name != "a_with_other_shape"]
    assert len(set(distinct_ids)) == len(distinct_ids)


def test_explicit_collective_id_is_kept(collective_ids):
    assert collective_ids["explicit"] == 0


def test_collective_id_of_tag_is_stable_across_releases(collective_ids):
    """Kernels of separately built registries must derive the same id from the same tag."""
    assert collective_ids["a"] == COLLECTIVE_ID_OF_TAG_A


@requires_backend
def test_loading_second_tag_with_same_collective_id_raises(built_project):
    import torch

    kernels = pallas_aot.load(built_project.registry, target="v6e")
    x = torch.ones(8, 128, device="xla")
    kernels["first_colliding"](x, COLLIDING_TAGS[0])

    with pytest.raises(pallas_aot.ShardingError, match=f"tag '{COLLIDING_TAGS[0]}' and tag '{COLLIDING_TAGS[1]}'"):
        kernels["second_colliding"](x, COLLIDING_TAGS[1])


def test_build_rejects_reserved_id_and_irreproducible_tag(project):
    kernels = {"reserved": (8, {"collective_id": FIRST_DERIVED_ID}), "irreproducible": (8, {"tag": "object"})}

    stderr = build_kernels(project, kernels, status=1).stderr

    assert f"collective_id is {FIRST_DERIVED_ID}, expected a value below" in stderr
    assert "has the type object, which has no reproducible form" in stderr
