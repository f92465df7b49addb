#!/usr/bin/env bash
# The experiments with the KFAC preconditioner. Run from the checkout's root, with the data sets under data/:
#
#     benchmarks/experiments.sh NAME [more flags for compare]
#
# Each keeps its runs in benchmarks/results/NAME. Add --resume to reuse them, --redraw to print the
# stored report without training, or --retime to repeat the timing pass when the machine is idle.
set -euo pipefail
name=${1:?give the name of an experiment}
shift
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
more=(--log-dir "benchmarks/results/$name" "$@")
compare() { python -m kfac_train.compare "$@" "${more[@]}"; }

cifar=(cifar --data-dir data/cifar10 --no-download)
short_search=(--trials 12 --search-flags "--model resnet8 --max-steps 300")
four_arms=(--arms kfac sgd adamw muon)

case $name in
cifar-resnet8)
    compare "${cifar[@]}" --model resnet8 --max-steps 600 "${four_arms[@]}" \
        "${short_search[@]}" --budgets 0.3 0.5 0.7 --seeds 3 --curve-points 2 \
        --timing-steps 100 --confirm
    ;;
cifar-batch-32 | cifar-batch-512)
    compare "${cifar[@]}" --model resnet8 --epochs 2 --batch-size "${name##*-}" --arms kfac sgd \
        --trials 12 --search-flags "--epochs 1" --budgets 0.25 0.35 0.5 0.7 --curve-points 2 \
        --timing-steps 50
    ;;
cifar-resnet20-held-out)
    arms=()
    declare -A choose=([kfac]="--optimizer sgd" [sgd]="--kfac-update-freq 0")
    check() {
        arms+=(--arm "$*: ${choose[$1]:---optimizer $1} --max-steps $2 --base-lr $3 --weight-decay $4")
    }
    check kfac 1966 0.2 7.6e-4
    check kfac 1966 0.41 3.8e-4
    check muon 1966 0.09 0.0086
    check muon 1966 0.18 0.0043
    for steps in 1404 1966; do
        check kfac $steps 0.41 7.6e-4
        check muon $steps 0.18 0.0086
    done
    check adamw 2808 0.014 0.03
    for decay in 0.03 0.1; do check adamw 2808 0.029 $decay; done
    check sgd 2808 0.46 2.5e-4
    for decay in 2.5e-4 1e-3 5e-4; do check sgd 2808 0.23 $decay; done
    compare "${cifar[@]}" --model resnet20 --holdout 0.1 --arms "${arms[@]}" \
        --curve-points 2 --timing-steps 20
    ;;
cifar-resnet20)
    # The recipe's defaults are the settings that the check above chose.
    compare "${cifar[@]}" --model resnet20 --max-steps 3120 --budgets 0.5 0.7 0.85 --seeds 3 \
        "${four_arms[@]}" --curve-points 2 --timing-steps 300 --confirm
    ;;
cifar-30-epochs)
    compare "${cifar[@]}" --model resnet20 --epochs 30 --arms kfac sgd --timing-steps 100
    ;;
kfac-pytorch)
    compare "${cifar[@]}" --model resnet8 --max-steps 200 --arms \
        --arm "kfac: --momentum 0.9 --weight-decay 5e-4" \
        --arm "kfac-pytorch: --kfac-backend kfac-pytorch --momentum 0.9 --weight-decay 5e-4" \
        --trials 8 --search-flags "--max-steps 100" --budgets 0.25 0.5 0.7 --curve-points 1 \
        --timing-steps 20
    ;;
*)
    echo "no experiment is named $name" >&2
    exit 2
    ;;
esac
