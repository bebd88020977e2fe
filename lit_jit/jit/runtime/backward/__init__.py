"""Gives a compiled call the backward passes that eager code has.

A compiled backward runs once, cannot be differentiated, and gives zeros where eager gives no gradient. The forward
cannot know what will be asked of it, so the choice is made when the gradients arrive: they go to the compiled backward,
or the call runs again eagerly (`replay`). A `fork` makes that choice for any graph; `direct` is a cheaper way for the
commonest kind. The replay can go once a compiled backward can be repeated and differentiated
(https://github.com/pytorch/pytorch/issues/91469).
"""
