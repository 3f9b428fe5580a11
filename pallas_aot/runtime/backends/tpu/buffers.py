"""The preparation of a tensor's device buffer for donation.

torch_tpu lets a tensor and its clones share one buffer, and donates an input without checking for other references.
"""

import torch


def covers_storage(tensor: torch.Tensor) -> bool:
    """Return whether overwriting `tensor` replaces every element of its storage."""
    return tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def unshare_buffer(tensor: torch.Tensor) -> None:
    """Give `tensor` a buffer that no clone refers to, by a write that changes nothing. torch_tpu copies on write."""
    first_element = tensor.detach()[(slice(1),) * tensor.ndim]
    first_element.masked_fill_(torch.zeros((), dtype=torch.bool, device=tensor.device), 0)
