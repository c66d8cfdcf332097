"""The files of torch.save. They are read without PyTorch, and nothing they name is imported or called."""
