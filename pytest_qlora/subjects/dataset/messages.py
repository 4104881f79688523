"""The wording of the findings on training rows and label masks.

Each table maps a kind of finding to the end of the sentence "N of M rows ...", and to advice on how to fix it.
"""

COLUMN_ADVICE = (
    "if the answers are in another column, name it: columns = { prompt = ..., completion = ... } or --column"
)

TEMPLATE_FINDINGS = {
    "double_bos": (
        "start with two BOS tokens",
        "the text already contains the BOS that the tokenizer adds; give conversations as messages, or remove it",
    ),
    "stop_token": (
        "have an answer whose last token does not stop generation after a reload",
        "train with the end token that the base's generation_config.json names, or ship one that names yours",
    ),
    "answer_altered": (
        "lose part of an answer in the chat template",
        "reasoning models' templates often strip reasoning; set training.chat_template_path to one that keeps it",
    ),
    "turn_dropped": (
        "lose a turn or a tool in the chat template",
        'use only turns that the template renders, such as one "system" turn first, or set training.chat_template_path',
    ),
    "templated_twice": (
        "already contain a chat template's markers, and are wrapped in them again",
        'take the markers out, or give such rows as plain "text"',
    ),
    "special_token": ("contain text that is read as one of the template's special tokens", "reword or remove it"),
    "turn_flags": (
        "have a weight or a flag that training ignores",
        "training supervises each whole answer that does not have weight = 0, and no other turn",
    ),
    "earlier_turn": (
        "have an earlier answer that is rendered differently from how it would be generated",
        "give each answer a row of its own, with weight = 0 on the earlier ones",
    ),
    "text_lost": (
        "lose spaces or letters in the tokenizer",
        "the tokenizer's files are damaged or were converted wrongly; take them from the base's publisher",
    ),
    "text_changed": ("come back changed from the tokenizer", "the model cannot read or write that text as it is"),
    "prompt_not_prefix": (
        "do not start with the prompt that a server would send",
        "train and serve with one chat template, whose generation prompt opens an answer just as training does",
    ),
}

ROW_FINDINGS = {
    "missing_answer": ("have no answer", COLUMN_ADVICE),
    "empty_answer": ("have an empty answer", "they teach the model to say nothing; fill them in or remove them"),
    "empty_prompt": ("have an empty prompt", "fill them in or remove them"),
    "duplicate": ("repeat an earlier row exactly", "`qlora split --drop-duplicates` removes them"),
    "conflicting_labels": ("have the same prompt as an earlier row but a different label", "keep the right one"),
    "conflicting_answers": ("answer an earlier row's prompt in other words", ""),
    "near_duplicate": ("nearly repeat an earlier row", ""),
    "past_context": ("are longer than the base's context", "lower max_length, or shorten them"),
}

MASK_FINDINGS = {
    "all_masked": (
        "reach the model with every label masked",
        "a collator that searches for a response marker is not finding it; keep the labels of setup.train_dataset",
    ),
    "prompt_supervised": (
        "are trained on their prompts",
        "keep the labels of setup.train_dataset, or set training.completion_only_loss = false if this is intended",
    ),
    "text_supervised": (
        "are plain text, which has no prompt to leave out, though the recipe asks for loss on answers only",
        "give them as messages, or as prompt and completion",
    ),
    "stop_masked": (
        "have an answer whose stop token is not supervised, so the model never learns to stop",
        "if the pad token is the EOS, use a collator that masks by position, such as TRL's or DataCollatorForSeq2Seq",
    ),
    "answer_masked": ("have an answer that is only partly supervised", "keep the labels of setup.train_dataset"),
    "padding_supervised": ("are trained on padding", "pad the labels with -100"),
    "labels_shifted": (
        "have labels that differ from their input tokens",
        "the model shifts labels itself; do not shift them",
    ),
    "other_text": TEMPLATE_FINDINGS["prompt_not_prefix"],
    **TEMPLATE_FINDINGS,
}

LOST_ROW_FINDINGS = {
    "truncated": ("are cut before the end of an answer", "raise training.max_length"),
    "dropped": ("never reach the model, because no answer starts within max_length", "raise training.max_length"),
    "removed": (
        "never reach the model though they fit",
        "trainers drop a row whose labels are all masked; look at what the trainer does to setup.train_dataset",
    ),
}
