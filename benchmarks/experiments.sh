#!/usr/bin/env bash
# The training experiments. Run from the checkout's root, with the data sets under data/:
#
#     benchmarks/experiments.sh NAME [more flags for compare]
#
# Each keeps its runs in benchmarks/results/NAME. A stored run is reused only if its settings, its
# data and the code are unchanged, and the output says so. Add --redraw to print the stored report
# without training, or --retime to repeat the timing pass when the machine is idle.
set -euo pipefail
name=${1:?give the name of an experiment}
shift
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
more=(--log-dir "benchmarks/results/$name" "$@")
compare() { python -m kfac_train.compare "$@" "${more[@]}"; }
start_from() { # Offer the runs of another experiment, which compare checks like its own.
    local theirs=benchmarks/results/$1/results.jsonl ours=benchmarks/results/$name/results.jsonl
    [ -f "$theirs" ] || return 0
    mkdir -p "benchmarks/results/$name"
    touch "$ours"
    sort -u -o "$ours" "$ours" "$theirs"
}

cifar=(cifar --data-dir data/cifar10 --no-download)
short_search=(--trials 12 --search-flags "--model resnet8 --max-steps 300")
four_arms=(--arms kfac sgd adamw muon)
race=(--precision bf16 --lr-schedule wsd --warmup-fraction 0.1 --cooldown-fraction 0.4 --curve-points 1)
resnet8=("${cifar[@]}" --model resnet8 --batch-size 512 --epochs 4 "${race[@]}" --seeds 3)
llama=(lm --data data/python-source --model llama --layers 2 --width 96 --heads 3 --context 128
    --max-steps 200 --val-tokens 65536 "${race[@]}" --seeds 3)
llama_search=(--search-holdout 0.01 --trials 8 --search-flags "--max-steps 100" --refine)
fine_tuning=(--arms kfac-optimizer adamw --arm "adamw: --momentum 0.9 --weight-decay 0.01" --curve-points 1)

case $name in
race-llama*) [ -d data/python-source ] || python benchmarks/make_code_corpus.py data/python-source ;;
esac

case $name in
race-llama)
    compare "${llama[@]}" "${llama_search[@]}" --batch-size 64 \
        --arms kfac-optimizer no-curvature muon soap adamw \
        --arm "soap: --input-lr-scale 3" --arm "adamw: --input-lr-scale 3" \
        --baselines no-curvature muon soap adamw --budgets 0.55 0.85 --timing-steps 180
    ;;
race-llama-same-settings)
    # Both arms take the same named settings, so that only the curvature differs.
    start_from race-llama
    compare "${llama[@]}" --batch-size 64 --arms kfac-optimizer no-curvature --budgets 0.55 0.85 \
        --input-lr-scale 3 --lr 0.034 --momentum 0.87 --weight-decay 0.0075 --timing-steps 180
    ;;
race-llama-batch-*)
    compare "${llama[@]}" "${llama_search[@]}" --batch-size "${name##*-}" \
        --arms kfac-optimizer no-curvature muon \
        --baselines no-curvature muon --budgets 0.55 0.7 0.85 1.15 --timing-steps 180
    ;;
race-resnet8)
    compare "${resnet8[@]}" --arms kfac-optimizer no-curvature muon --baselines no-curvature muon \
        --budgets 0.7 0.85 --trials 8 --search-flags "--max-steps 130" --refine --timing-steps 330
    ;;
race-resnet8-same-settings)
    start_from race-resnet8
    compare "${resnet8[@]}" --arms kfac-optimizer no-curvature --budgets 0.7 0.85 \
        --input-lr-scale 3 --lr 0.084 --momentum 0.81 --weight-decay 0.013 --timing-steps 330
    ;;
race-resnet20)
    # At the recipe's defaults, against the 84.1% that SGD reaches in cifar-resnet20.
    compare "${cifar[@]}" --model resnet20 --max-steps 1560 --precision bf16 --curve-points 1 \
        --arms kfac-optimizer --timing-steps 0
    ;;
cifar-resnet8)
    compare "${cifar[@]}" --model resnet8 --max-steps 600 "${four_arms[@]}" \
        "${short_search[@]}" --budgets 0.3 0.5 0.7 --seeds 3 --curve-points 2 \
        --timing-steps 100 --confirm
    ;;
cifar-ablations)
    start_from cifar-resnet8
    # Damping this strong leaves the gradient's direction as it is.
    compare "${cifar[@]}" --model resnet8 --max-steps 600 --arms kfac sgd "${short_search[@]}" \
        --arm "no curvature: --kfac-relative-damping 1e6" --arm "classic: --kfac-step-control kl" \
        --budgets 0.3 0.5 0.7 --curve-points 2 --timing-steps 100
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
lm-wikitext)
    compare lm --data data/wikitext-2-small --model transformer --tokenizer word \
        --criterion adaptive_loss "${four_arms[@]}" --max-steps 150 --curve-points 1 --timing-steps 30
    ;;
fine-tuning-resnet18)
    [ -d data/small-folder ] || python benchmarks/make_image_folder.py data/cifar10 data/small-folder
    compare imagenet --train-dir data/small-folder/train --val-dir data/small-folder/val \
        --weights timm/resnet18.a1_in1k --image-size 64 --augmentation flip --epochs 3 --workers 0 \
        "${fine_tuning[@]}" --trials 10 --search-holdout 0.25 --seeds 3 --budgets 0.5 0.8 --timing-steps 60
    ;;
fine-tuning-lora)
    PYTHONPATH=benchmarks${PYTHONPATH:+:$PYTHONPATH} compare lm --data data/tinyshakespeare/input.txt \
        --model lora_model:distilgpt2 --tokenizer distilbert/distilgpt2 --context 64 --batch-size 8 \
        --max-steps 30 --val-tokens 4096 \
        "${fine_tuning[@]}" --trials 8 --search-holdout 0.01 --seeds 3 --budgets 0.6 0.8 1.2 --timing-steps 30
    ;;
fine-tuning-dpo)
    compare preference --data data/preferences/politeness.json --model distilbert/distilgpt2 \
        --max-steps 24 --precision bf16 "${fine_tuning[@]}" --trials 6 --timing-steps 24
    ;;
*)
    echo "no experiment is named $name" >&2
    exit 2
    ;;
esac
