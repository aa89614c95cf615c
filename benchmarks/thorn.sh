#!/usr/bin/env bash
# Every run behind docs/thorn.md: about half an hour on two cores. Started again, it keeps finished runs.
# DATA_DIR holds Fashion-MNIST, imdb.csv, and CIFAR-10 as cifar10/{train,test}/CLASS/*.jpg.
# Usage: benchmarks/thorn.sh DATA_DIR few|few-without|digits|many|elsewhere|text
set -euo pipefail
data=(seed=3 "data-dir=$1")
few=(dataset=fashion-mnist clients=6 fraction-train=1.0 rounds=20 samples-per-client=1000 test-samples=2000)
compare() { fedthorn compare "$@" --out runs/thorn; }

case $2 in
few) fedthorn gauntlet "${few[@]}" "${data[@]}" defense=thorn --out runs/thorn-few ;;
few-without) fedthorn gauntlet "${few[@]}" "${data[@]}" defense=thorn reference=0 --out runs/thorn-few-without ;;
digits) fedthorn gauntlet seed=3 defense=thorn --out runs/thorn-digits ;;
many)
  compare examples/reference.toml "${data[@]}" defense=thorn attack=none,cba,fence,mimic
  compare examples/reference.toml "${data[@]}" defense=thorn attack=mimic reference=0
  ;;
elsewhere)
  four=("${data[@]}" clients=4 malicious-fraction=0.25 fraction-train=1.0 partition=iid rounds=20
    samples-per-client=2000 test-samples=2000 trigger=patch)
  pair() {
    compare "${four[@]}" "$@" attack=cba defense=thorn
    compare "${four[@]}" "$@" attack=none defense=fedavg
  }
  pair "dataset=$1/cifar10" model=small-cnn
  pair dataset=fashion-mnist model=narrow_net:narrow_net plugin-dir=benchmarks
  ;;
text) compare examples/imdb-small-bert.toml "${data[@]}" attack=cba defense=thorn reference=0 ;;
esac
