"""Coverage of default imputation's 95% intervals, in samples of 1,000 from the real populations.

python -m tests.validation.real_coverage [REPEATS]
"""

import sys

import pandas as pd

import smmissing as smm
from tests.validation.real_data import STUDIES, population, remove


def coverage(study, repeats):
    """Return each coefficient's coverage with full and with imputed data, and the samples fitted."""
    everyone, runs = population(study), []
    truth = smm.glm(study.formula, everyone, study.family).fit("cc").params
    # A sample drawn with replacement repeats outliers, which can then look like codes.
    real = dict.fromkeys(everyone.select_dtypes("number"), smm.missing_codes())
    for seed in range(repeats):
        full = everyone.sample(1000, replace=True, random_state=seed, ignore_index=True)
        try:
            fits = {
                "full": smm.glm(study.formula, full, study.family, rules=real).fit("cc"),
                "mi": smm.glm(study.formula, remove(study, full, seed), study.family, rules=real).fit(
                    m=12, rng=seed
                ),
            }
        except smm.SmmissingError:
            continue
        limits = {name: fit.conf_int().reindex(truth.index) for name, fit in fits.items()}
        runs.append(pd.DataFrame({name: truth.between(each[0], each[1]) for name, each in limits.items()}))
    return 100 * sum(each.astype(int) for each in runs) / len(runs), len(runs)


if __name__ == "__main__":
    print(
        "| Analysis | Samples | Full data | `mi` | Lowest under `mi` | Its full data |\n" + "|---" * 6 + "|"
    )
    for name, study in STUDIES.items():
        found, count = coverage(study, int(sys.argv[1]) if sys.argv[1:] else 400)
        means, lowest = found.mean(), found.loc[found.mi.idxmin()]
        cells = (*means, lowest.mi, lowest.full)
        print(f"| {name} | {count} | " + " | ".join(f"{x:.0f}" for x in cells) + " |", flush=True)
