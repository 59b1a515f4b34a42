"""The flags that name a corpus and a tokenizer, for the commands that parse with plain argparse."""

import argparse

from xla_mlm.corpus.hub import HubOptions
from xla_mlm.corpus.settings import CorpusSettings


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_corpus_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the corpus")
    group.add_argument(
        "--train_file",
        "--train_data_file",
        "--train_data_files",
        nargs="+",
        action="extend",
        default=[],
        metavar="F",
        help="files, folders, globs or URLs, or - for standard input: text, FASTA, JSON Lines, CSV or Parquet",
    )
    group.add_argument("--dataset_name", metavar="NAME", help="a dataset on the Hugging Face Hub, in place of files")
    group.add_argument("--dataset_config_name", "--dataset_config", metavar="NAME", help="that dataset's config")
    group.add_argument("--text_column_name", metavar="NAME", help="a table's column of text (default: the obvious one)")
    group.add_argument("--rare_residues_to_x", action="store_true", help="turn U, Z, O and B into X, as ProtTrans did")
    group.add_argument("--limit", type=positive, metavar="N", help="read only the first N documents")
    group.add_argument("--cache_dir", metavar="D", help="where downloads and token caches are kept")
    group.add_argument("--token", help="a Hugging Face token, for a private model or dataset")


def add_tokenizer_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the tokenizer")
    group.add_argument(
        "--tokenizer_name",
        "--tokenizer_name_or_path",
        "--model_name_or_path",
        required=True,
        metavar="T",
        help="a model on the Hub, a folder, or a SentencePiece .model file",
    )
    group.add_argument("--model_type", metavar="TYPE", help="such as bert, where the tokenizer's files do not say")
    group.add_argument("--model_revision", metavar="REV", help="a branch, tag or commit on the Hub")
    group.add_argument("--trust_remote_code", action="store_true", help="run the tokenizer's own code from the Hub")


def corpus_settings(flags: argparse.Namespace) -> CorpusSettings:
    return CorpusSettings(
        sources=tuple(flags.train_file),
        dataset_name=flags.dataset_name,
        dataset_config_name=flags.dataset_config_name,
        text_column_name=flags.text_column_name,
        rare_residues_to_x=flags.rare_residues_to_x,
        cache_dir=flags.cache_dir,
        limit=flags.limit,
        token=flags.token,
    )


def hub_options(flags: argparse.Namespace) -> HubOptions:
    return HubOptions(flags.cache_dir, flags.model_revision, flags.token, flags.trust_remote_code)
