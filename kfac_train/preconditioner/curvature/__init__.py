"""Pure maths on stacks of matrices."""
