"""The GRU, LSTM and Transformer translators."""
