"""Take one batch through two models, or one model in two ways, and find where they part."""
