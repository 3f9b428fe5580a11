"""A cache for a kernel's padded and sharded forms, which lets the result of `load` be garbage collected."""

import functools
from collections.abc import Callable, Hashable

from pallas_aot.runtime.kernel import Kernel, get_kernel_impl


def cache_on_kernel(derive: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """Memoize `derive(kernel, *arguments)` in `kernel`. A global cache would keep its build server running."""

    @functools.wraps(derive)
    def get_derived_kernel(kernel: Kernel, *arguments: Hashable) -> Kernel:
        key = derive, arguments
        cache = get_kernel_impl(kernel).adapter_cache
        derived_kernel = cache.get(key)
        if derived_kernel is None:
            derived_kernel = cache[key] = derive(kernel, *arguments)
        return derived_kernel

    return get_derived_kernel
