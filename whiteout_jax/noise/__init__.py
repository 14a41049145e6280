"""Pure, keyed transforms that turn a linear map into a noisy one."""
