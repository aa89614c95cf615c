#!/usr/bin/env bash
# Every run behind the shipped detector and benchmarks/gate.md. Started again, it keeps finished runs.
# Usage: benchmarks/gate.sh DATA_DIR collect|train|test|reference|gated|distilbert
set -euo pipefail
text=(examples/imdb-small-bert.toml "data-dir=$1" reference=0)
images=(examples/reference.toml "data-dir=$1" reference=0)
distilbert=(examples/imdb-distilbert.toml "data-dir=$1" reference=0)

# The tables are kept in the repository, so that training and evaluation need no new runs.
keep() {
  mkdir -p "benchmarks/results/$1"
  cp "runs/$1/collection.json" "benchmarks/results/$1"
  for table in "${@:2}"; do gzip -nc "runs/$1/$table" >"benchmarks/results/$1/$table.gz"; done
}

case $2 in
collect)
  collect() { fedthorn detector collect "$@" seed=0,1,2 --out runs/gate-train; }
  collect "${text[@]}" attack=none rounds=8
  collect "${text[@]}" attack=none 'partition=dirichlet(alpha=1.0)'
  collect "${text[@]}" attack=none 'partition=dirichlet(alpha=5.0)' rounds=5
  collect "${text[@]}" attack=label-flip poison-rate=0.3 malicious-fraction=0.2
  collect "${text[@]}" attack=label-flip poison-rate=1.0 malicious-fraction=0.3 rounds=4
  # First rounds are the noisiest, so there are more of them.
  collect "${text[@]}" test-samples=100 attack=none rounds=3 samples-per-client=300,350,450
  collect "${text[@]}" test-samples=100 rounds=2 samples-per-client=350 \
    attack=label-flip poison-rate=1.0 malicious-fraction=0.3
  collect "${text[@]}" test-samples=100 rounds=2 samples-per-client=450 \
    attack=label-flip poison-rate=0.3 malicious-fraction=0.2
  collect "${text[@]}" test-samples=100 attack=none rounds=2 samples-per-client=370,380,390,410,420,430,440
  # Once flippers are kept out, the model converges and their mark changes.
  collect "${text[@]}" attack=label-flip poison-rate=1.0 malicious-fraction=0.3 'defense=multi-krum(f=3)'
  digits() { collect rounds=8 reference=0 "$@"; }
  both='partition=iid,dirichlet(alpha=1.0)'
  digits clients=10 attack=none 'partition=iid,dirichlet(alpha=0.5)'
  digits clients=10,20 attack=none 'partition=dirichlet(alpha=0.3),dirichlet(alpha=1.0)'
  digits clients=10 "$both" attack=label-flip poison-rate=1.0 malicious-fraction=0.2
  digits clients=10 "$both" 'attack=ipm(epsilon=2)' poison-rate=0.5 malicious-fraction=0.1
  digits clients=10 partition=iid 'attack=spa(start=5, radius=none, shot-epochs=2)' \
    poison-rate=0.5 malicious-fraction=0.2
  fedthorn detector collect "${images[@]}" attack=none rounds=15 seed=0,1 --out runs/gate-train
  keep gate-train nodes.csv
  ;;
train)
  fedthorn detector train benchmarks/results/gate-train --classifiers logistic-regression \
    --false-alarms 0.02 --out detectors/gate/default.json --force
  ;;
test)
  collect() { fedthorn detector collect "$@" --out runs/gate-test; }
  collect "${text[@]}" attack=none,label-flip poison-rate=0.3 seed=3,4,5
  collect "${text[@]}" attack=none 'partition=dirichlet(alpha=1.0)' seed=3,4,5
  collect "${images[@]}" attack=none seed=3
  collect "${text[@]}" attack=none seed=26,27,28,34,35,36
  collect "${text[@]}" attack=label-flip poison-rate=0.1 seed=29,30,31,32,33
  keep gate-test nodes.csv
  collect() { fedthorn detector collect "${text[@]}" rounds=5 "$@" --out runs/gate-paper; }
  collect attack=none "seed=$(seq -s, 6 15)"
  collect attack=label-flip poison-rate=0.1 "seed=$(seq -s, 16 25)"
  keep gate-paper nodes.csv rounds.csv runs.csv
  ;;
reference)
  collect() { fedthorn detector collect "$@" second-opinion=off history-mb=0 --out runs/gate-reference; }
  python benchmarks/gate_sites.py "$1" runs/gate-sites
  flip=(attack=label-flip poison-rate=0.1) both=(attack=none,label-flip poison-rate=0.1)
  by_site='partition=column(name=site)'
  bert() { collect examples/imdb-small-bert.toml test-samples=100 "$@"; }
  bert "data-dir=$1" attack=none seed=300,301,302,303,304,305
  bert "data-dir=$1" "${flip[@]}" seed=310,311,312,313,314,315
  bert dataset=runs/gate-sites/imdb-and-yelp.csv "$by_site" attack=none seed=300
  bert dataset=runs/gate-sites/sentences.csv "$by_site" clients=9 "${both[@]}" seed=300
  small() { collect rounds=10 evaluate-every=10 test-samples=200 "$@"; }
  small dataset=runs/gate-sites/heart.csv label-column=disease "$by_site" "${both[@]}" seed=300,301,302
  ten() { small clients=10 fraction-train=1 samples-per-client=800 "$@"; }
  shifted=("${both[@]}" partition=iid,shifted seed=300,301,302)
  others=('attack=cba,sign-flip,ipm,gaussian' partition=iid seed=303)
  ten dataset=digits "${shifted[@]}"
  ten dataset=fashion-mnist "data-dir=$1" "${shifted[@]}"
  for table in adult:income satellite:classes letterrecognition:lettr; do
    data=("dataset=$1/${table%:*}.csv" "label-column=${table#*:}")
    # Letter has no measurement that a site could shift.
    [[ $table == letter* ]] && partitions=iid || partitions=iid,shifted
    ten "${data[@]}" "${both[@]}" "partition=$partitions" seed=300,301,302
    ten "${data[@]}" attack=none 'partition=dirichlet(alpha=1.0)' seed=300,301
    ten "${data[@]}" "${others[@]}"
  done
  keep gate-reference nodes.csv
  ;;
gated)
  attacked=("${text[@]}" attack=label-flip poison-rate=1.0 malicious-fraction=0.3)
  fedthorn compare "${attacked[@]}" gate=default,off seed=34,35,36 --out runs/gated
  ;;
distilbert)
  fedthorn run "${distilbert[@]}" seed=3 save-sketches=true --out runs/distilbert --resume-or-start
  fedthorn run "${distilbert[@]}" seed=4 clients=6 rounds=2 test-samples=20 gate=default \
    attack=label-flip poison-rate=1.0 malicious-fraction=0.1 --out runs/distilbert-flipped --resume-or-start
  fedthorn run examples/imdb-distilbert.toml "data-dir=$1" seed=5 clients=6 rounds=4 max-tokens=64 \
    test-samples=20 second-opinion=off gate=default on-alarm=log attack=label-flip poison-rate=0.1 \
    malicious-fraction=0.1 --out runs/distilbert-reference --resume-or-start
  ;;
esac
