"""The normalised words of texts and of stored documents, as 64-bit hashes.

Near-copies and leaked test items are found by these, so they decide batches. The rule is the same on every machine and
Python, because it reads `characters.txt`, which is derived from Unicode 14, and never `unicodedata`:

1. Each character is folded: to its compatibility decomposition (NFKD) without case, and to 0-9 if it is a digit.
   The letters ı ø ł đ ħ æ œ become i o l d h ae oe.
2. Accents, the vowel points of Hebrew and Arabic, and invisible characters such as the soft hyphen are ignored.
3. Punctuation, symbols, control tokens, broken UTF-8 and all else that is no letter, mark or digit count as spaces.
4. A word is one of these:
   - a run of letters and marks, so the vowel signs of Indic scripts break no word;
   - one character of a script without spaces, such as Chinese, Japanese or Thai, with the marks that follow it;
   - one digit. So "$1,000.50" equals "1000.50", "\\frac{1}{2}" equals "\\frac12", and "2x" equals "2 x". It follows
     that "1.5" equals "15".
5. The words s, t, d, m, ll, re and ve join the word before them, unless that is a digit. So "don't", "don ' t" and
   "dont" are equal.
6. A word's hash is SplitMix64's finalizer of the polynomial of its code points, in `kernels.BASE` modulo 2 ** 64. That
   of a digit is its code point.

Near-copies are compared after `join_digits`, since all large tables of numbers have the same runs of five digits. It
makes one word of consecutive digits, and ends it early wherever the last four digits, read as a number, are 1 or 2
modulo 7. Such words have about 3.5 digits, and one digit more or less changes only those next to it. They are hashed
as letters are.

A stored document has the words of its raw text unless the tokenizer lost some of it: as an unknown token, or through a
normalizer that strips marks, as uncased BERT's does.
"""

from tokenloom.words.hashed import Words, are_digits, join_digits, words_of_texts
from tokenloom.words.stored import OwnTextUnknown, StoreWords

VERSION = 2
"""Part of every cache key that depends on words. Raise it when any document's words change."""

__all__ = ["VERSION", "OwnTextUnknown", "StoreWords", "Words", "are_digits", "join_digits", "words_of_texts"]
