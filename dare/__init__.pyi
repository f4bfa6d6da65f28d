"""The public names. `__init__.py` reads this list and imports each on first use."""

from . import adaptation as adaptation
from . import networks as networks
from .adaptation.closed_form import discrepancy as discrepancy
from .core.checks import InputError as InputError
from .core.checks import Stopped as Stopped
from .estimators.classical import KernelRidge as KernelRidge
from .estimators.classical import LocalPolynomial as LocalPolynomial
from .estimators.classical import Neighbours as Neighbours
from .estimators.foreign import JaxPair as JaxPair
from .estimators.foreign import Scikit as Scikit
from .estimators.many import fit_many as fit_many
from .estimators.mlp import MLP as MLP
from .estimators.sieve import Sieve as Sieve
from .estimators.sparse import SparseNetwork as SparseNetwork
from .problems.compositions import Additive as Additive
from .problems.compositions import Composition as Composition
from .problems.holder import Holder as Holder
from .problems.least_favourable import LeastFavourable as LeastFavourable
from .problems.reference import reference_risk as reference_risk
from .problems.regression import Regression as Regression
from .rates.rate import Rate as Rate
from .rates.rate import compare_rates as compare_rates
from .rates.rate import fit_rate as fit_rate
from .reading.tables import read_curves as read_curves
from .sweeps.diagnosis import bias_variance as bias_variance
from .sweeps.engine import Interrupted as Interrupted
from .sweeps.engine import adapt as adapt
from .sweeps.engine import sweep as sweep
from .sweeps.replay import replay as replay
from .sweeps.result import Result as Result
from .sweeps.result import load as load

__version__: str
