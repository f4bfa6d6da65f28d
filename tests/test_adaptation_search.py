"""The thesis's objective, the search for g, and what researchers bring of their own."""

import dataclasses

import equinox as eqx
import jax
import numpy as np
import pytest
import scipy.stats
from sklearn.neighbors import KNeighborsRegressor

import dare
from dare import adaptation as da
from dare.adaptation import matching, search
from dare.adaptation.maps import Curves, FeatureMap
from dare.adaptation.mismatch import Mismatch, bin_means
from dare.adaptation.samples import Samples
from dare.adaptation.transport import transports

KEY = jax.random.key(0)


def samples_of(scenario, n, replicate=0):
    draw = scenario.draw(dare.Keys(5, replicate), n)
    return draw, Samples.of(draw.observe(n, da.Aligned()), scenario.hints, None)


def over_the_oracle(scenario, methods, n, replicates=3):
    table = dare.adapt(scenario, [*methods, "oracle"], [n], replicates, seed=5).table
    assert set(table["status"]) == {"ok"}
    risks = table.groupby("estimator")["risk"].mean()
    return risks / risks["oracle"]


def network(key, dim, feature_dim):
    return eqx.nn.MLP(dim, feature_dim, 32, 2, key=key)


def shifted(f, **options):
    def sampler(least):
        return lambda key, n: least + jax.random.uniform(key, (n, 1)) ** 0.5

    return da.Domains(sampler(0), sampler(2), f, features=lambda x: x % 2, beta=1, **options)


@pytest.mark.parametrize(
    "scenario", [da.Skewed(), da.Scaling(dim=2), da.Warp(), da.Rotation(), da.Curved()], ids=str
)
def test_g0_gives_both_domains_the_stated_law(scenario):
    for replicate in range(2):
        draw = scenario.draw(dare.Keys(0, replicate), 2000)
        for x in draw.source.x, draw.target.x:
            for column in draw.truth.features(x).T:
                assert scipy.stats.kstest(column, scipy.stats.beta(2, 4).cdf).pvalue > 1e-4


def test_the_baselines_match_what_they_say():
    rng = np.random.default_rng(0)
    source, target = rng.beta(2, 5, (500, 2)), rng.normal(3, 2, (500, 2)) @ [[1, 0.5], [0, 1]]
    moved = matching.covariances(source, target)(target)
    np.testing.assert_allclose(moved.mean(axis=0), source.mean(axis=0))
    np.testing.assert_allclose(np.cov(moved.T), np.cov(source.T), atol=1e-6)
    moved = matching.quantiles(source, target)(target)
    np.testing.assert_allclose(np.sort(moved, axis=0), np.sort(source, axis=0))


def test_bins_may_split_a_row():
    rows, edges = np.arange(10.0)[:, None] ** 2, np.array([0, 0.25, 0.6, 1])
    finer = np.split(np.repeat(rows, 2), [5, 12])
    np.testing.assert_allclose(bin_means(rows, edges)[:, 0], [part.mean() for part in finer])


@pytest.mark.parametrize("law", [scipy.stats.uniform(), scipy.stats.beta(2, 4), scipy.stats.norm()])
def test_the_mismatch_tells_equal_laws_from_a_small_shift(law):
    rng, mismatch = np.random.default_rng(0), Mismatch(3000, 1000)
    pairs = [[law.rvs((n, 1), random_state=rng) for n in (3000, 1000)] for _ in range(30)]
    assert max(mismatch(*pair) for pair in pairs) < mismatch.limit(1)
    assert min(mismatch(a, b + 0.5 * law.std()) for a, b in pairs) > mismatch.limit(1)


@pytest.mark.parametrize("scenario", [da.Skewed(), da.Rotation()], ids=str)
def test_the_objective_s_gradient_against_differences(scenario):
    draw, samples = samples_of(scenario, 300)
    objective = da.Discrepancy().exact_objective(samples)
    source, target = samples.features(FeatureMap(draw.truth.features))
    target = target + 0.05
    value = objective.at(source, target)
    gradients = objective._gradients(value, source, target)
    moves = [1e-8 * np.random.default_rng(i).normal(size=source.shape) for i in range(2)]
    rise = objective.at(source + moves[0], target + moves[1]).total - value.total
    assert value.discrepancy > 0
    assert np.vdot(gradients, moves) == pytest.approx(rise, rel=1e-3)


def test_the_fitted_f_attains_the_stated_minimum_within_the_bound():
    draw, samples = samples_of(da.Translation(), 500)
    method = da.Discrepancy(radius=0.5)
    fit = method.estimate(KEY, samples.observed, samples.hints)
    objective, f = method.exact_objective(samples), fit.model.f
    assert np.linalg.norm(f.weights) == pytest.approx(0.5)
    loss = np.mean((fit.model(samples.x) - samples.y) ** 2)
    assert loss == pytest.approx(objective(fit.model.g).loss)
    assert objective(fit.model.g).total <= objective(FeatureMap(draw.truth.features)).total + 1e-9


def test_the_theorem_allows_a_map_that_squeezes_the_target():
    draw, samples = samples_of(da.Translation(), 8192)
    back = matching.boxes(samples.x, samples.target_x)
    squeezed = FeatureMap(after=(back, lambda z: 0.1 + 0.8 * z), gate=samples.gate())
    scores = draw.score(da.Discrepancy().with_head(KEY, squeezed, samples).model)
    assert scores["objective_gap"] < scores["objective_tolerance"] / 100
    assert scores["risk"] > 20 * scores["source_risk"]


def test_a_failed_search_has_a_status_of_its_own():
    @dataclasses.dataclass(frozen=True)
    class Idle(da.Discrepancy):
        def choose_each(self, keys, each):
            return [FeatureMap() for _ in each]

    table = dare.adapt("skewed", [Idle(name="idle"), "discrepancy"], [256], 2).table
    assert table.groupby("estimator")["status"].agg(set).to_dict() == {
        "idle": {"suboptimal"},
        "discrepancy": {"ok"},
    }
    assert table["risk"].notna().all()


def test_aligned_follows_a_warp_that_moments_cannot():
    ratios = over_the_oracle(da.Warp(), ["aligned", "means", "coral"], 4096, 4)
    assert ratios["aligned"] < 2 < ratios[["means", "coral"]].min() / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario", [da.Nuisance(), da.Oblique(), da.Curved(), da.Rotation()], ids=str
)
def test_aligned_learns_what_matching_the_inputs_cannot(scenario):
    ratios = over_the_oracle(scenario, ["aligned", "coral", "quantiles"], 4096)
    assert ratios["aligned"] < 2.5
    assert ratios[["coral", "quantiles"]].min() > 2 * ratios["aligned"]


@pytest.mark.slow
def test_many_features_get_a_deep_head():
    ratios = over_the_oracle(da.Nuisance(dim=7, feature_dim=5), ["aligned"], 2048, 2)
    assert ratios["aligned"] < 2


def test_sizes_may_differ_and_either_may_be_swept():
    for settings, sizes in (
        ({"target_size": 100}, (400, 100)),
        ({"source_size": 300}, (300, 400)),
        ({"target_size": "n / 4"}, (400, 100)),
    ):
        _, samples = samples_of(da.Skewed(**settings), 400)
        assert (len(samples.x), len(samples.target_x)) == sizes
    result = dare.adapt(da.Skewed(source_size=4096), "aligned", [16, 4096], 6)
    risks = result.table.groupby("n")["risk"].mean()
    assert risks[4096] < risks[16] / 3
    with pytest.raises(dare.InputError, match="target_size"):
        da.Skewed(target_size=0)


@pytest.mark.slow
def test_scenarios_take_the_responses_and_metrics_of_regression():
    scenario = da.Translation(response="binary", metrics=["sup"])
    assert set(samples_of(scenario, 100)[1].y) == {0, 1}
    table = dare.adapt(scenario, "aligned", [128, 4096], 3).table
    assert (table["sup"] ** 2 > table["risk"]).all()
    risks = table.groupby("n")["risk"].mean()
    assert risks[4096] < risks[128] / 3


def test_any_regressor_may_be_the_head():
    head = KNeighborsRegressor(1)
    fit = dare.replay(da.Translation(), da.Aligned(head=head), n=200)
    np.testing.assert_allclose(fit.model(fit.draw.source.x[:200]), fit.draw.source.y[:200])
    with pytest.raises(dare.InputError, match="leave out head"):
        da.Discrepancy(form="exact", head="mlp")


def test_domains_may_draw_a_new_f_for_each_replicate():
    scenario = shifted(lambda key, x: jax.random.normal(key) + 0 * x[:, 0])
    draws = [scenario.draw(dare.Keys(0, replicate), 16) for replicate in range(2)]
    assert draws[0].source_test.y[0] == draws[0].target_test.y[0] != draws[1].source_test.y[0]


def test_a_pipeline_hears_that_it_predicts_in_the_target():
    class Listening:
        def fit(self, x, y, sample_domain):
            return self

        def predict(self, x, sample_domain):
            return np.asarray(sample_domain, float)

    fit = dare.replay(da.Translation(target_size=40), da.Skada(Listening()), n=64)
    assert fit.model(np.zeros((3, 1))).tolist() == [-1] * 3


@pytest.mark.slow
def test_own_modules_as_g_and_f():
    scenario = shifted(lambda x: np.sin(9 * (x[:, 0] % 2)), family=network)
    head = dare.Neural(lambda key, dim: eqx.nn.MLP(dim, "scalar", 32, 2, key=key))
    methods = [da.Aligned(name="g"), da.Aligned(head=head, name="both"), "source-only"]
    ratios = over_the_oracle(scenario, methods, 2048, 2)
    assert ratios[["g", "both"]].max() < ratios["source-only"] / 5


@pytest.mark.slow
def test_an_edit_to_a_global_of_g_is_compiled():
    namespace = {"eqx": eqx, "SIGN": 1.0, "__name__": "notebook"}
    exec(
        "class Signed(eqx.Module):\n"
        "    linear: eqx.nn.Linear\n"
        "    def __call__(self, x): return SIGN * self.linear(x)\n"
        "def build(key, dim, feature_dim): return Signed(eqx.nn.Linear(dim, feature_dim, key=key))",
        namespace,
    )
    samples = samples_of(da.Oblique(), 64)[1]._replace(family=namespace["build"])
    before = jax.tree.structure(search.random_starts(KEY, samples))
    assert jax.tree.structure(search.random_starts(KEY, samples)) == before
    namespace["SIGN"] = -1.0
    assert jax.tree.structure(search.random_starts(KEY, samples)) != before


@pytest.mark.slow
def test_restarts_and_replicates_train_side_by_side_as_they_do_alone(pretend):
    method = da.MMD(steps=30)
    each = [samples_of(da.Oblique(), 256, replicate)[1] for replicate in range(2)]
    alone = method.choose_each([KEY, KEY], each)
    pretend()
    together = method.choose_each([KEY, KEY], each)
    for samples, first, second in zip(each, alone, together, strict=True):
        # Nothing determines a common offset of the features, so rounding errors move it.
        assert np.ptp(np.subtract(samples.features(first), samples.features(second))) < 1e-2


def test_curves_span_the_polynomials_and_can_be_lowered():
    x = np.random.default_rng(0).normal(size=(500, 3))
    cubic, wanted = Curves.whitening(x).raised().raised(), x[:, :1] * x[:, 1:2] - x[:, 2:]
    cubic = cubic.with_weights(np.linalg.lstsq(cubic.basis(x), wanted)[0])
    np.testing.assert_allclose(cubic.lowered(2, x)(x), wanted, atol=1e-4)


def test_a_symmetric_law_is_not_mirrored_by_chance():
    rng, mismatch = np.random.default_rng(0), Mismatch(2048, 2048)
    for _ in range(60):
        found = transports(rng.normal(size=(2048, 1)), rng.normal(20, size=(2048, 1)), mismatch)
        assert not min(found, key=lambda each: each.score).turns
