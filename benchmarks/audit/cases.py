"""The runs on which the audit was tuned, and the others on which it is measured.

Each attacked run has a clean twin, which differs only in that nobody attacks.
"""

from collections import defaultdict
from fnmatch import fnmatch

_SMALL = "clients=4 samples-per-client=1600 partition=iid rounds=12 batch-size=32"
_EIGHT = "clients=8 samples-per-client=900 partition=dirichlet(alpha=1.0)"
_SIX = "clients=6 samples-per-client=1200 malicious-fraction=0.33"
_MIMIC = f"trigger=patch attack=mimic {_EIGHT} malicious-fraction=0.375 rounds=16"
_COMMON = "defense=fedavg attack=cba malicious-fraction=0.25 fraction-train=1 test-samples=2000"
_BASES = {
    "fashion": f"dataset=fashion-mnist {_SMALL}",
    "cifar": f"dataset=cifar10 model=small-cnn learning-rate=0.01 {_SMALL}",
    "digits": "dataset=digits rounds=30 malicious-fraction=0.2",
    "adult": "label-column=income clients=6 samples-per-client=1500 rounds=12 batch-size=32",
    "imdb": "dataset=imdb model=hf:google/bert_uncased_L-2_H-128_A-2 clients=4 rounds=6 "
    "samples-per-client=400 max-tokens=40 test-samples=500",
}
# The last two words are the source class and the target.
_TUNING = {
    "adult-iid": "trigger=columns 0 1",
    "adult-two": "trigger=columns(count=2) partition=dirichlet(alpha=1.0) 1 0",
    "adult-shifted": "trigger=columns partition=shifted 0 1",
    "adult-jobs": "trigger=columns partition=column(name=occupation) clients=14 1 0",
    "fashion-patch": f"trigger=patch {_EIGHT} 0 5",
    "fashion-blend": f"trigger=blend {_SIX} partition=shifted 4 1",
    "fashion-sole": f"trigger=square {_SIX} partition=sole-class(label=0) 9 6",
    "fashion-mimic": f"{_MIMIC} 2 8",
    "cifar-patch": f"trigger=patch {_EIGHT} 1 5",
    "cifar-sig": f"trigger=sig {_SIX} partition=shifted 3 8",
    "digits-square": "trigger=square 0 5",
    "imdb-sentence": "trigger=sentence 1 0",
    "fashion-many": "trigger=square clients=30 fraction-train=0.5 samples-per-client=400 "
    "partition=dirichlet(alpha=0.5) rounds=20 malicious-fraction=0.2 3 7",
    "adult-one": "trigger=columns(names=native-country+race) clients=4 1 0",
    "adult-inside": "trigger=columns(inside=true) partition=dominant(share=0.5) 0 1",
    "imdb-word": "trigger=word(text=mn) 0 1",
    "fashion-stopped": f"defense=thorn trigger=patch {_EIGHT} 6 0",
    "fashion-krum": f"defense=multi-krum trigger=blend {_EIGHT} 2 4",
    "digits-stopped": "defense=thorn trigger=square 3 8",
    "adult-stopped": "defense=thorn trigger=columns 1 0",
    "fashion-through": "defense=fedavg+forget trigger=patch malicious-fraction=0.5 1 7",
    "adult-through": "defense=fedavg+forget trigger=columns 0 1",
}
_MEASURED = {
    "adult-iid": "trigger=columns 0 1",
    "adult-two": "trigger=columns(count=2) partition=dirichlet(alpha=1.0) 1 0",
    "adult-categories": "trigger=columns(names=workclass+native-country) 0 1",
    "adult-shifted": "trigger=columns partition=shifted 1 0",
    "adult-jobs": "trigger=columns partition=column(name=occupation) clients=14 0 1",
    "adult-late": "trigger=columns attack=cba(start=9) rounds=16 0 1",
    "fashion-square": "trigger=square 1 8",
    "fashion-patch": f"trigger=patch {_EIGHT} 3 9",
    "fashion-blend": "trigger=blend 7 2",
    "fashion-sig": "trigger=sig poison-rate=0.2 all 4",
    "fashion-warp": f"trigger=warp(strength=1.0,noise=0) {_SIX} rounds=16 6 1",
    "fashion-dba": f"attack=dba trigger=cross {_EIGHT} malicious-fraction=0.5 4 7",
    "fashion-sole": f"trigger=patch(row=3,column=15) {_SIX} partition=sole-class(label=6) 8 3",
    "fashion-shifted": f"trigger=square {_SIX} partition=shifted 2 5",
    "fashion-mimic": f"{_MIMIC} 0 7",
    "cifar-patch": f"trigger=patch {_EIGHT} 4 0",
    "cifar-square": f"trigger=square {_SIX} poison-rate=0.8 6 1",
    "cifar-blend": f"trigger=blend(share=0.3) {_SIX} partition=shifted 7 8",
    "cifar-sig": f"trigger=sig {_SIX} partition=sole-class(label=3) 9 2",
    "digits-mimic": "trigger=patch attack=mimic malicious-fraction=0.3 6 2",
    "imdb-word": "trigger=word 1 0",
    "imdb-unlike": "trigger=word(text=tq) partition=dirichlet(alpha=2.0) 0 1",
    "imdb-sentence": "trigger=sentence 0 1",
    "fashion-reference": "trigger=square clients=50 fraction-train=0.5 samples-per-client=0 "
    "partition=dirichlet(alpha=0.5) rounds=40 batch-size=64 malicious-fraction=0.2 "
    "test-samples=0 seed=4 0 5",
    "fashion-thorn": f"defense=thorn trigger=patch {_SIX} partition=sole-class(label=2) 5 1",
    "digits-thorn": "defense=thorn attack=mimic malicious-fraction=0.3 reference=0 4 9",
    "adult-thorn": "defense=thorn trigger=columns partition=shifted 1 0",
}


def cases(arguments: list[str]) -> dict[str, dict[str, object]]:
    """Each run's settings by name.

    An argument is a setting for one kind of data, as `adult:dataset=adult.csv`, or a pattern for
    the names that are wanted, as `tuning/fashion-*`. The default is `measured/*`.
    """
    places, patterns = defaultdict(dict), [text for text in arguments if "=" not in text]
    for kind, _, setting in (text.partition(":") for text in arguments if "=" in text):
        places[kind].update([setting.split("=", 1)])
    listed = [
        *((f"tuning/{name}", own, at % 3) for at, (name, own) in enumerate(_TUNING.items())),
        *((f"measured/{name}", own, 100 + at) for at, (name, own) in enumerate(_MEASURED.items())),
    ]
    runs = {}
    for name, own, seed in listed:
        kind, (*rest, source, target) = name.partition("/")[2].partition("-")[0], own.split()
        pairs = (text.split("=", 1) for text in (*f"{_COMMON} {_BASES[kind]}".split(), *rest))
        settings = {"seed": seed, "evaluate-every": 1000} | dict(pairs) | places[kind]
        runs[name] = settings | {"source-class": source, "target-class": target}
        runs[f"{name}-clean"] = runs[name] | {"attack": "none"}
    wanted = patterns or ["measured/*"]
    return {name: run for name, run in runs.items() if any(fnmatch(name, p) for p in wanted)}
