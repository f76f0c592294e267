"""The torch.distributed back end. All of it is private."""
