"""A run's tokenizer, as one of transformers' that gives the same tokens."""

from typing import Any

from kfac_train.data.text.tokenizers import END_OF_LINE, UNKNOWN, HuggingFaceTokenizer, Tokenizer
from kfac_train.runtime import huggingface


def for_transformers(tokenizer: Tokenizer) -> Any:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        # Training gave the model no token types, and GPT-2 would add an embedding for them.
        # Only what is in `init_kwargs` is saved, and it is saved from the attribute.
        inner, names = tokenizer.inner, ["input_ids", "attention_mask"]
        inner.model_input_names = inner.init_kwargs["model_input_names"] = names
        return inner
    transformers = huggingface.require("transformers", "Exporting a language model")
    import tokenizers as library
    from tokenizers import Regex, decoders, normalizers, pre_tokenizers

    numbered = tokenizer.kind == "numbers"
    symbols = map(str, range(len(tokenizer))) if numbered else tokenizer.symbols
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    built = library.Tokenizer(library.models.WordLevel(vocabulary, UNKNOWN))
    if tokenizer.kind == "char":
        built.pre_tokenizer = pre_tokenizers.Split(Regex("(?m)."), "isolated")
        built.decoder = decoders.Fuse()
    else:
        built.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if tokenizer.kind == "word":
        built.normalizer = normalizers.Sequence(
            [
                normalizers.Replace(Regex("[\x1c-\x1f]"), " "),  # Only Python splits at these.
                normalizers.Replace(Regex(r"(?<=\S)\s*\n"), f" {END_OF_LINE} "),
            ]
        )
        built.decoder = decoders.Sequence(
            [
                # No word starts with a space, so this joins them all with spaces.
                decoders.WordPiece(prefix=" ", cleanup=False),
                decoders.Fuse(),
                decoders.Replace(Regex(f" ?{END_OF_LINE} ?"), "\n"),
            ]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=built,
        eos_token=None if tokenizer.end_token is None else END_OF_LINE,
        split_special_tokens=True,  # Training did not look for "<eos>" inside other text.
        clean_up_tokenization_spaces=False,
    )
