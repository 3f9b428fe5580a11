"""The search for the inputs of a compiled graph that `Kernel.in_place` overwrites, whose buffers can be donated.

AOTAutograd's graphs are functional: a graph returns the new value of an input, and the caller copies it back. Both
frameworks also split a graph into partitions that run one after another. A backend therefore calls
`mark_donation_candidates` on the complete graph, and `find_donated_inputs` on each partition.
"""

from collections.abc import Iterator

from torch.fx import Graph, Node

from pallas_aot.runtime.torch_ops.internals import OpOverload

# Maps the name of each `in_place` operator to the indices of the tensors that its caller overwrites.
UPDATED_TENSOR_INDICES: dict[str, tuple[int, ...]] = {}
# The `Node.meta` key under which an `in_place` operator maps each updated tensor's index to the number of users of that
# graph input. Partitions inherit `Node.meta` from the complete graph.
_USER_COUNTS = "pallas_aot_input_user_counts"


def mark_donation_candidates(graph: Graph) -> None:
    """Record on each `in_place` operator which of its tensors are graph inputs, and how many nodes use each."""
    if any(node.name.startswith("tangents_") for node in graph.find_nodes(op="placeholder")):
        return  # The inputs of a backward graph are saved tensors, and nothing is copied back into them.
    for node, tensor_index, graph_input in _iterate_updated_inputs(graph):
        users = _collect_users(graph_input)
        if all(user.op != "output" for user in users):
            node.meta[_USER_COUNTS] = {**node.meta.get(_USER_COUNTS, {}), tensor_index: len(users)}


def find_donated_inputs(partition: Graph) -> list[int]:
    """Return the indices of the partition's inputs that are overwritten later and that no other partition uses."""
    inputs = partition.find_nodes(op="placeholder")
    donated_indices = set()
    for node, tensor_index, graph_input in _iterate_updated_inputs(partition):
        users = _collect_users(graph_input)
        has_all_users = len(users) == node.meta.get(_USER_COUNTS, {}).get(tensor_index)
        if has_all_users and all(user.op != "output" for user in users):
            donated_indices.add(inputs.index(graph_input))
    return sorted(donated_indices)


def _iterate_updated_inputs(graph: Graph) -> Iterator[tuple[Node, int, Node]]:
    """Yield `(operator node, tensor index, graph input)` for each updated tensor that is an input or a view of one."""
    for node in graph.nodes:
        if not isinstance(node.target, OpOverload):
            continue
        for tensor_index in UPDATED_TENSOR_INDICES.get(node.target.name(), ()):
            base = node.args[0][tensor_index]
            while _is_view(base):
                base = base.args[0]
            if base.op == "placeholder":
                yield node, tensor_index, base


def _collect_users(node: Node) -> set[Node]:
    """Return the nodes that use `node`, directly or through views."""
    users = set(node.users)
    for user in node.users:
        if _is_view(user):
            users |= _collect_users(user)
    return users


def _is_view(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.is_view
