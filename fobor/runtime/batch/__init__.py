"""serve-batch: folders to rows, with resuming, sorting and watching."""
