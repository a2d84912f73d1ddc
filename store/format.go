package store

import (
	"errors"
	"fmt"
	"slices"

	"github.com/certrotor/certrotor/internal/pemfile"
	"github.com/certrotor/certrotor/store/internal/format"
)

// encodeEntry puts the note before the key, so that a file that is cut short cannot lose the note and still load.
func (c Config) encodeEntry(entry Entry) ([]byte, error) {
	chain, key, pairErr := format.EncodePair(c.Keys, entry.Pair)
	note, noteErr := format.Note{Received: entry.Received, Signer: entry.Signer, Requested: entry.Requested}.Line()
	return slices.Concat(chain, note, key), errors.Join(pairErr, noteErr)
}

func (c Config) readEntry(path string) (*Entry, error) {
	contents, err := pemfile.LoadWith(c.Keys, path)
	if err != nil {
		return nil, err
	}
	pair, err := contents.Pair()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	note := format.FindNote(contents.Text...)
	return &Entry{Pair: pair, Received: note.Received, Signer: note.Signer, Requested: note.Requested}, nil
}

func (c Config) readPending() (*Pending, error) {
	data, err := pemfile.ReadFile(c.pendingPath())
	if err != nil {
		return nil, err
	}
	key, note, err := format.DecodePending(c.Keys, data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", c.pendingPath(), err)
	}
	return &Pending{Key: key, Name: note.Request, Since: note.Since, LifetimeLimit: note.LifetimeLimit}, nil
}
