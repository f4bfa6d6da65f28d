"""The paper's figures, and the stored tables that they are drawn from."""
