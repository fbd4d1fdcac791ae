"""From an origin back to where its operand became unfit, on the values of the faulty step."""
