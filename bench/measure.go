package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

// bench is the stack that is measured.
type bench struct {
	*stack.Stack
	// travelled is shared by the rows about S3.
	travelled []journey
	ctx       context.Context
	// creates is what the node's pool hits and misses will add up to.
	creates uint64
	// tookWarm says that a refill is due.
	tookWarm bool
	// subjects are the sessions of the trial under way.
	subjects []string
}

// sample is one measurement. It times only the part that counts.
type sample func(*bench) (time.Duration, error)

// measure alternates a row with its baseline, so that both meet the same machine.
func (b *bench) measure(row row, count int) (result, error) {
	var own, base []time.Duration
	round := func() error {
		baseline, err := row.baseline.sample(b)
		if err != nil {
			return fmt.Errorf("%s: %w", row.baseline.name, err)
		}
		took, err := row.sample(b)
		if err != nil {
			return err
		}
		own, base = append(own, took), append(base, baseline)
		_, err = b.awaitPool(false)
		return err
	}

	// The first round warms caches, and is left out.
	if err := round(); err != nil {
		return result{}, err
	}
	before, err := b.awaitPool(true)
	for i := 0; i < count && err == nil; i++ {
		err = round()
	}
	if err != nil {
		return result{}, err
	}
	after, err := b.awaitPool(true)
	pool := poolUse{Hits: after.GetPoolHits() - before.GetPoolHits(), Misses: after.GetPoolMisses() - before.GetPoolMisses()}
	return newResult(row, own[1:], base[1:], pool), err
}

func (b *bench) node() (*v1.Node, error) {
	nodes, err := client.Collect(b.ListNodes(b.ctx, nil))
	if err != nil {
		return nil, err
	}
	if len(nodes) != 1 {
		return nil, fmt.Errorf("the stack has %d nodes, not one", len(nodes))
	}
	return nodes[0], nil
}

// awaitPool waits for a report of a full pool that is newer than the last create.
// A refill is reported at once, but a miss only with the next regular report, which
// exact waits for.
func (b *bench) awaitPool(exact bool) (node *v1.Node, err error) {
	err = stack.Eventually(b.ctx, time.Minute, func() error {
		if node, err = b.node(); err != nil {
			return err
		}
		counted := node.GetPoolHits()+node.GetPoolMisses() >= b.creates
		if int(node.GetWarmSandboxes()) < b.Config.Node.PoolSize || !counted && (exact || b.tookWarm) {
			return fmt.Errorf("the warm pool did not fill: %v", node)
		}
		return nil
	})
	b.tookWarm = false
	return node, err
}

func timed(action func() error) (time.Duration, error) {
	began := time.Now()
	err := action()
	return time.Since(began), err
}

// create makes a session, of the pool's size if size is nil.
func (b *bench) create(size *v1.Size) (string, error) {
	b.creates++
	b.tookWarm = b.tookWarm || size == nil
	response, err := b.Sessions.CreateSession(b.ctx, &v1.CreateSessionRequest{Size: size})
	return response.GetSession().GetId(), err
}

func (b *bench) remove(id string) error {
	_, err := b.Sessions.DeleteSession(b.ctx, &v1.DeleteSessionRequest{Session: id})
	return err
}

func (b *bench) exec(id string, args ...string) error {
	result, err := b.Run(b.ctx, id, &v1.Command{Args: args}, client.Streams{})
	if code := result.Exit.GetCode(); code != 0 {
		return fmt.Errorf("%q exited with %d", args, code)
	}
	return err
}

// inSession runs a sample in a new session, once the pool has made up for it.
func inSession(measure func(b *bench, id string) (time.Duration, error)) sample {
	return func(b *bench) (time.Duration, error) {
		id, err := b.create(nil)
		if err != nil {
			return 0, err
		}
		if err := b.exec(id, "true"); err != nil {
			return 0, err
		}
		if _, err := b.awaitPool(false); err != nil {
			return 0, err
		}
		took, err := measure(b, id)
		return took, errors.Join(err, b.remove(id))
	}
}

// inUsedSession is inSession with new, incompressible data on disk and in memory.
func inUsedSession(measure func(b *bench, id string) (time.Duration, error)) sample {
	return inSession(func(b *bench, id string) (time.Duration, error) {
		script := fmt.Sprintf("head -c %d /dev/urandom >/dev/shm/data && head -c %d /dev/urandom >data", memoryInUse, diskInUse)
		if err := b.exec(id, "sh", "-c", script); err != nil {
			return 0, err
		}
		return measure(b, id)
	})
}
