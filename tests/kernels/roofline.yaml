kernels:
  k:
    function: roofline:run_case
