"""From a batch to its loss, and from the losses of several batches to one optimizer step."""
