package agent

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
)

// Update changes the Agent to config, but for its Dir and Logger. An entry that
// is deeply equal to a running one is left alone, so one that holds a func never
// is. A changed entry starts again from its store, and asks for a certificate
// only if it needs another. The files of a removed entry stay.
//
// After an error, the earlier configuration is still in force.
func (a *Agent) Update(config Config) error {
	if config.Dir != a.dir {
		return fmt.Errorf("the agent's folder cannot change from %q while it runs; restart it", a.dir)
	}
	if err := config.Validate(); err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return errors.New("the agent has stopped")
	}
	before := *a.entries.Load()
	after := carryOver(before, config.entries())
	removed, added := without(before, after), without(after, before)
	// Closing comes first, because an added entry may need the same lock or port.
	closeAll(removed)
	if err := a.openAll(added); err != nil {
		closeAll(added)
		for _, e := range removed {
			_ = e.open(a) // It is tried again once it runs.
		}
		a.publish(before, removed)
		return err
	}
	a.publish(after, added)
	return nil
}

// carryOver returns an entry for each config: the running one if that is unchanged.
func carryOver(running []*entry, configs []entryConfig) (entries []*entry) {
	for _, config := range configs {
		i := slices.IndexFunc(running, func(e *entry) bool { return reflect.DeepEqual(e.config, config) })
		if i >= 0 {
			entries = append(entries, running[i])
		} else {
			entries = append(entries, &entry{config: config})
		}
	}
	return entries
}

func without(entries, others []*entry) []*entry {
	return slices.DeleteFunc(slices.Clone(entries), func(e *entry) bool { return slices.Contains(others, e) })
}

func (a *Agent) openAll(entries []*entry) error {
	for _, e := range entries {
		if err := e.open(a); err != nil {
			return fmt.Errorf("%s: %w", e.config.entryName(), err)
		}
	}
	return nil
}

// publish makes entries the Agent's, and starts the new ones if it runs.
func (a *Agent) publish(entries, fresh []*entry) {
	a.entries.Store(new(entries))
	a.noteStatusChange()
	if a.runCtx == nil {
		return
	}
	for _, e := range fresh {
		e.start(a.runCtx, a)
	}
}
