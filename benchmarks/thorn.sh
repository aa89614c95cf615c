#!/usr/bin/env bash
# Every run behind docs/thorn.md: about two hours on two cores. Started again, it keeps finished runs,
# also those of defenses.sh.
# Usage: benchmarks/thorn.sh DATA_DIR MNIST_DIR
set -euo pipefail
reference=(examples/reference.toml "data-dir=$1")
compare() { fedthorn compare "$@" --out runs/defenses; }

compare "${reference[@]}" seed=3,4,5 attack=none defense=thorn,fedavg
compare "${reference[@]}" seed=3 attack=none defense='fedavg(momentum=0.5)'
compare "${reference[@]}" seed=3,4,5 attack=cba,fence defense=thorn
compare "${reference[@]}" seed=3 attack='dba,spa,neurotoxin,constrained,shrink,fence(rho=1)' defense=thorn
compare "${reference[@]}" seed=3 attack=alie,min-max,label-flip defense=thorn,fedavg
compare "${reference[@]}" seed=3 attack='cba,fence,fence(rho=1),shrink' defense=feddlad
compare "${reference[@]}" seed=3 attack=cba,fence,shrink defense=median
compare "${reference[@]}" seed=3 attack=mimic defense=thorn,feddlad
# FedAvg diverges here, which is the result.
compare "${reference[@]}" seed=3 attack=ipm defense=thorn,fedavg || true

# One thing changed at a time.
elsewhere() { compare "${reference[@]}" seed=3 attack=cba defense=thorn "$@"; }
elsewhere partition=iid
elsewhere malicious-fraction=0.1,0.3
elsewhere source-class=7 target-class=1
elsewhere source-class=4 target-class=2
compare examples/reference.toml dataset=mnist "data-dir=$2" seed=3 attack=cba defense=thorn
compare examples/imdb-small-bert.toml "data-dir=$1" seed=3 attack=cba defense=thorn,feddlad

# What counts as attack success in a model that was never poisoned.
compare "${reference[@]}" seed=3 attack=cba poison-rate=0 source-class=4 target-class=2 defense=fedavg
compare examples/imdb-small-bert.toml "data-dir=$1" seed=3 attack=cba poison-rate=0 defense=fedavg

# Ablations.
compare "${reference[@]}" seed=3 attack=fence defense='thorn(tidy=0),thorn(memory=0)'
compare "${reference[@]}" seed=3 attack=min-max defense='thorn(contrary=0)'
compare examples/imdb-small-bert.toml "data-dir=$1" seed=3 attack=cba defense='thorn(spiky=0)'
compare "${reference[@]}" seed=3 attack=cba defense='thorn(momentum=0)'
compare "${reference[@]}" seed=3,4,5 attack=cba defense='thorn(mu=none)'
compare "${reference[@]}" seed=1 attack=cba defense='thorn,thorn(mu=none)'
compare "${reference[@]}" seed=3 attack=spa defense='thorn(clip=none)'

python benchmarks/tables.py runs/defenses
