import jax
import matplotlib
from hypothesis import settings

matplotlib.use("Agg")
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("quick", max_examples=15, derandomize=True, deadline=None)
settings.load_profile("quick")
