"""What goes on around torch.export while it records a model, so that it takes more models and assumes less of them."""
