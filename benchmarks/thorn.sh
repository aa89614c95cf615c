#!/usr/bin/env bash
# Every run behind docs/thorn.md: about half an hour on two cores. Started again, it keeps finished runs.
# DATA_DIR holds Fashion-MNIST, imdb.csv, and CIFAR-10 as cifar10/{train,test}/CLASS/*.jpg.
# Usage: benchmarks/thorn.sh DATA_DIR few|few-without|digits|many|elsewhere|text|keep
set -euo pipefail
data=(seed=3 "data-dir=$1")
few=(dataset=fashion-mnist fraction-train=1.0 rounds=20 samples-per-client=1000 test-samples=2000)
one() { fedthorn run "${@:2}" "${data[@]}" --out "runs/thorn/$1" --resume-or-start; }

case $2 in
few) fedthorn gauntlet "${few[@]}" "${data[@]}" clients=6 defense=thorn --out runs/thorn-few ;;
few-without)
  iid=("${few[@]}" partition=iid malicious-fraction=0.25 reference=0)
  for knowledge in clients none; do
    cell() { one "$knowledge-$1" "${iid[@]}" "${@:2}" "defense=thorn$([ $knowledge = clients ] || echo '(forget=none)')"; }
    cell cba clients=3 attack=cba
    cell constrained clients=3 attack=constrained trigger=blend
    cell neurotoxin clients=4 attack=neurotoxin trigger=patch
    cell sig clients=4 attack=cba trigger=sig source-class=all
    cell dba clients=8 attack=dba trigger=cross
    cell fence clients=8 'attack=fence(widen=3)'
  done
  ;;
digits) fedthorn gauntlet seed=3 defense=thorn --out runs/thorn-digits ;;
many)
  for attack in mimic none cba; do one "$attack" examples/reference.toml "attack=$attack"; done
  ;;
elsewhere)
  four=(clients=4 malicious-fraction=0.25 fraction-train=1.0 partition=iid rounds=20
    samples-per-client=2000 test-samples=2000 trigger=patch)
  three() {
    one "$1-thorn" "${four[@]}" "${@:2}" attack=cba defense=thorn
    one "$1-fedavg" "${four[@]}" "${@:2}" attack=cba defense=fedavg
    one "$1-clean" "${four[@]}" "${@:2}" attack=none defense=fedavg
  }
  three narrow dataset=fashion-mnist model=networks:narrow_net plugin-dir=benchmarks
  three cifar "dataset=$1/cifar10" model=small-cnn
  ;;
text) one text examples/imdb-small-bert.toml attack=cba defense=thorn reference=0 ;;
keep) python benchmarks/tables.py runs/thorn ;;
esac
