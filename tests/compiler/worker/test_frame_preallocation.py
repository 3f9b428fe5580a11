"""The launcher preallocates stack space for the Python frames of a worker."""


def test_deep_recursion_in_worker_causes_few_page_faults(project):
    """Without preallocated frame space, each call at the end of a stack chunk would map a new page."""
    source = """
        import resource

        def count_faults(depth):
            if depth:
                return depth > 0 and count_faults(depth - 1)
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for _ in range(200):
                count_faults(-1)
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        def f(x):
            assert max(map(count_faults, range(700))) < 100
            return x
    """
    project.write_default_project().write("kernel.py", source).build()
