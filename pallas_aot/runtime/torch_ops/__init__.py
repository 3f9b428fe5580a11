"""The integration of kernels with torch: autograd, `torch.library` operators, Dynamo and symbolic shapes."""
