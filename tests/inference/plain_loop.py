"""The reference: transformers alone, one document and one mask at a time."""

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer


class PlainLoop:
    def __init__(self, name, spaced=False):
        self.tokenizer, self.spaced = AutoTokenizer.from_pretrained(name), spaced
        self.model = AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32, use_kernels=False).eval()

    def ids(self, text):
        return self.tokenizer(" ".join(text) if self.spaced else text, return_tensors="pt")["input_ids"]

    @torch.no_grad()
    def log_probabilities(self, text, places):
        """[tokens, vocabulary], with these places masked. They count from 0, after the first special token."""
        ids = self.ids(text)
        ids[0, [place + 1 for place in places]] = self.tokenizer.mask_token_id
        return self.model(input_ids=ids).logits[0, 1:-1].log_softmax(-1)

    def token_score(self, text, place):
        return float(self.log_probabilities(text, [place])[place, self.ids(text)[0, place + 1]])

    def likelihood(self, text):
        return sum(self.token_score(text, place) for place in range(self.ids(text).shape[1] - 2))

    def odds(self, sequence, place, mutant, masked=None):
        scores = self.log_probabilities(sequence, masked or [place])[place]
        mutant_id, wild_id = self.tokenizer.convert_tokens_to_ids([mutant, sequence[place]])
        return float(scores[mutant_id] - scores[wild_id])

    @torch.no_grad()
    def embedding(self, text):
        return self.model.base_model(input_ids=self.ids(text)).last_hidden_state[0, 1:-1].mean(0).numpy()
