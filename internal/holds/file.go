package holds

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
)

const formatVersion = 1

type file struct {
	Version int    `json:"version"`
	Rules   []Rule `json:"rules"`
}

func readFile(path string) ([]Rule, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var stored file
	if err == nil {
		err = json.Unmarshal(data, &stored)
	}
	switch {
	case stored.Version > formatVersion:
		return nil, fmt.Errorf("%s has format version %d, from a newer release; upgrade, or move it away and restart", path, stored.Version)
	case err == nil && stored.Version < 1:
		err = errors.New("no format version")
	case err == nil && slices.ContainsFunc(stored.Rules, isMalformed):
		err = errors.New("a rule has no selector or no known state")
	}
	if err != nil {
		return nil, fmt.Errorf("%s is unreadable (%w); repair it or move it away, and restart", path, err)
	}
	return stored.Rules, nil
}

// writeFile replaces the file whole, so that a crash leaves the old rules or the new.
func writeFile(path string, rules []Rule) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	temporary, err := os.CreateTemp(dir, "holds-*.tmp") // mode 0600
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(temporary.Name()) }()
	if err := errors.Join(json.NewEncoder(temporary).Encode(file{formatVersion, rules}), temporary.Sync(), temporary.Close()); err != nil {
		return err
	}
	return os.Rename(temporary.Name(), path)
}
