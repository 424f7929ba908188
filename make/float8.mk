.PHONY: demo finetune test-distributed

demo: $(VENV)
	$(PY) -m firesteel demo

# Fine-tunes distilgpt2 for 200 steps in each recipe, and appends a line to the results after each.
FINETUNE_RECIPES ?= float32 tensorwise delayed rowwise mxfp8 blockwise rowwise_with_gw_hp static
FINETUNE_RESULTS ?= build/finetune.jsonl
finetune: $(VENV)
	mkdir -p $(dir $(FINETUNE_RESULTS))
	for recipe in $(FINETUNE_RECIPES); do \
		$(PY) examples/finetune.py --recipe $$recipe --length 32 --freeze-embeddings \
			--results $(FINETUNE_RESULTS) $(FINETUNE_FLAGS) || exit; \
	done

# Every two-rank check; `make test` runs a few of them.
test-distributed: $(VENV)
	FLOAT8_ALL_RANK_CHECKS=1 $(PY) -m pytest tests/float8/test_float8_distributed.py
