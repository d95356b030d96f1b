"""From records to token ids: tokenizers, chats, and what each record is."""
