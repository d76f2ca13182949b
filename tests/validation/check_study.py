"""How often ``check()`` flags the default imputation, and a poor one, in samples of 1,000 real rows.

python -m tests.validation.check_study [SAMPLES OF EACH POPULATION]
"""

import sys

import smmissing as smm
from tests.validation.real_data import STUDIES, population, remove


def flagged(study, seed, **options):
    data = remove(study, population(study).sample(1000, random_state=seed, ignore_index=True), seed)
    try:
        return (
            smm.glm(study.formula, data, study.family).fit(rng=seed, m=20, **options).check(rng=seed).flagged
        )
    except smm.SmmissingError as error:
        return f"refused: {error}"[:90]


if __name__ == "__main__":
    visits = STUDIES["office visits"]
    # Overdispersed counts, imputed under the Poisson likelihood.
    poor = {name: smm.covariate("1", law="normal") for name in visits.incomplete}
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else 2):
        print("poor model", flagged(visits, seed, models=poor), flush=True)
        for name, study in STUDIES.items():
            print(name, flagged(study, seed), flush=True)
