"""The files of models, replay buffers and run directories."""
