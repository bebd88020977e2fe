"""conversation -> the template's text -> the assistant's spans in it -> tokens."""
