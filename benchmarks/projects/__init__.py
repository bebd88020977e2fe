"""Whole projects, written as tutorials write them and with no thought of lit_jit, on generated data.

Each file has `EPOCHS`, and `build(folder)`, which returns a LightningModule and the other arguments of `fit`. One that
reads files also has `write_data(folder)`. Labels are noisy, so that the validation loss has a floor above zero.
"""

OWN = ["tables", "images", "text", "series", "audio", "ratings"]
FROM_LIBRARIES = {"molecules": "chemprop", "sales": "pytorch_forecasting"}
PROJECTS = [*OWN, *FROM_LIBRARIES]
