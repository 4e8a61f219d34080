package trials

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/coppice/coppice/bench/rig"

	"github.com/coppice/coppice/bench/report"
	"github.com/coppice/coppice/client"
	"github.com/coppice/coppice/e2e/stack"
	"github.com/coppice/coppice/internal/apikey"
	"github.com/coppice/coppice/internal/database"
	"github.com/coppice/coppice/internal/ids"
	"github.com/coppice/coppice/internal/rpc"
	v1 "github.com/coppice/coppice/proto/coppice/v1"
)

const (
	fewOrganisations, manyOrganisations = 10, 10_000
	// organisationsSpan is long enough for a CPU time that is counted in hundredths of a second.
	organisationsSpan = 2 * time.Minute
	// startupSpan is left out of the measurement, since a service reads every organisation once when it starts.
	startupSpan = 30 * time.Second
)

// Names have one length, so that one can replace another inside an encoded record.
func organisationName(i int) string { return fmt.Sprintf("idle-%05d", i) }

// idleStack is a stack with idle organisations, which are copies of the first.
type idleStack struct {
	*rig.Bench
	db               redis.UniversalClient
	keyID, sessionID string
}

// idleOrganisations compares the background cost of a stack with many idle organisations to
// that of one with few, over the same span of time.
func idleOrganisations(b *rig.Bench) (_ []report.Comparison, err error) {
	var stacks [2]*idleStack
	for i := range stacks {
		if stacks[i], err = newIdleStack(b); err != nil {
			return nil, err
		}
	}
	if err := errors.Join(stacks[0].grow(manyOrganisations), stacks[1].grow(fewOrganisations), rpc.Sleep(b.Ctx, startupSpan)); err != nil {
		return nil, err
	}
	var commands, cpu [2]float64
	for _, sign := range []float64{-1, 1} {
		if sign > 0 {
			err = errors.Join(err, rpc.Sleep(b.Ctx, organisationsSpan))
		}
		for i, s := range stacks {
			count, seconds, readErr := s.readCost()
			commands[i] += sign * count / organisationsSpan.Seconds()
			cpu[i] += sign * seconds * 1000 / organisationsSpan.Seconds()
			err = errors.Join(err, readErr)
		}
	}
	const baseline = "with 10 organisations"
	return []report.Comparison{
		report.Compare("commands/s", commands[0], baseline, commands[1]).Named("organisations-commands").Within(1.2),
		report.Compare("ms/s", cpu[0], baseline, cpu[1]).Named("organisations-cpu").Within(1.2),
	}, errors.Join(err, stacks[0].checkCopies(manyOrganisations))
}

// readCost returns the commands that Redis has run, and the CPU time of Redis and the services.
func (s *idleStack) readCost() (commands, cpuSeconds float64, _ error) {
	pids, pidsErr := serviceProcesses(s.Bench)
	info, infoErr := s.db.InfoMap(s.Ctx, "stats").Result()
	commands, parseErr := strconv.ParseFloat(info["Stats"]["total_commands_processed"], 64)
	return commands, processorTime(pids), errors.Join(pidsErr, infoErr, parseErr)
}

// newIdleStack starts a stack, and gives one organisation a key, a policy, a secret and a suspended session.
func newIdleStack(b *rig.Bench) (_ *idleStack, err error) {
	s := &idleStack{}
	// With the default, the audit log would have work to do for another 15 minutes.
	settings := map[string]any{"credentials.audit_archive_after": "10s"}
	if s.Bench, err = b.StartStack(stack.Options{Isolation: b.Isolation, Settings: settings}); err != nil {
		return nil, err
	}
	db, err := database.Open(s.Config.Redis)
	if err != nil {
		return nil, err
	}
	s.Later(db.Close)
	key, err := s.Coppice(s.Ctx, "org", "create", organisationName(1))
	if err != nil {
		return nil, err
	}
	ctx := client.WithAPIKey(s.Ctx, key)
	_, policyErr := s.Policies.SetPolicy(ctx, &v1.SetPolicyRequest{Name: "own", Source: rig.Ceiling})
	_, secretErr := s.Secrets.SetSecret(ctx, &v1.SetSecretRequest{Secret: &v1.Secret{Name: "TOKEN", Unbound: true}, Value: []byte("a value for the benchmark")})
	created, createErr := s.Sessions.CreateSession(ctx, &v1.CreateSessionRequest{})
	s.db, s.keyID, s.sessionID = db.Redis, apikey.ID(key), created.GetSession().GetId()
	_, suspendErr := s.Sessions.SuspendSession(ctx, &v1.SuspendSessionRequest{Session: s.sessionID})
	return s, errors.Join(policyErr, secretErr, createErr, suspendErr)
}

// grow copies that organisation in Redis once it is idle, until the stack has count of them
// including the operator's. It then restarts the services, which were not told of the copies.
func (s *idleStack) grow(count int) error {
	model := organisationName(1)
	if err := stack.Eventually(s.Ctx, 3*time.Minute, func() error {
		busy, err := s.db.Exists(s.Ctx, database.OrgKey(model, "due"), database.OrgKey(model, "audit-writers")).Result()
		if err == nil && busy > 0 {
			err = errors.New("the organisation still has work scheduled")
		}
		return err
	}); err != nil {
		return err
	}
	writes, err := s.writesFor(model)
	for i := 2; i < count && err == nil; i++ {
		rename := strings.NewReplacer(model, organisationName(i), s.keyID, ids.Key.New(), s.sessionID, ids.Session.New())
		_, err = s.db.Pipelined(s.Ctx, func(pipe redis.Pipeliner) error {
			for _, write := range writes {
				args := make([]any, len(write))
				for n, arg := range write {
					args[n] = rename.Replace(arg)
				}
				pipe.Do(s.Ctx, args...)
			}
			return nil
		})
	}
	if err != nil {
		return err
	}
	return s.Restart()
}

// writesFor lists the commands that would write an organisation's keys, and its entries in the
// shared ones. It leaves out streams, keys that expire, and the usage, which describes the bucket.
func (s *idleStack) writesFor(org string) (writes [][]string, _ error) {
	add := func(write ...string) {
		if strings.Contains(strings.Join(write, " "), org) {
			writes = append(writes, write)
		}
	}
	keys, err := s.db.Keys(s.Ctx, database.GlobalKey("*")).Result()
	for _, key := range keys {
		if s.db.TTL(s.Ctx, key).Val() > 0 || strings.Contains(key, ":usage:") {
			continue
		}
		switch s.db.Type(s.Ctx, key).Val() {
		case "string":
			add("SET", key, s.db.Get(s.Ctx, key).Val())
		case "set":
			for _, member := range s.db.SMembers(s.Ctx, key).Val() {
				add("SADD", key, member)
			}
		case "hash":
			for field, value := range s.db.HGetAll(s.Ctx, key).Val() {
				add("HSET", key, field, value)
			}
		case "zset":
			for _, entry := range s.db.ZRangeWithScores(s.Ctx, key, 0, -1).Val() {
				add("ZADD", key, fmt.Sprint(entry.Score), entry.Member.(string))
			}
		}
	}
	return writes, err
}

// checkCopies makes sure that the API sees the copies as organisations with a session.
func (s *idleStack) checkCopies(count int) error {
	all, err := client.Collect(s.ListOrganisations(s.Ctx, &v1.ListOrganisationsRequest{PageSize: 1000}))
	sessions := 0
	for _, org := range all {
		sessions += int(org.GetUsed().GetSessions())
	}
	if err == nil && (len(all) != count || sessions != count-1) {
		err = fmt.Errorf("the API lists %d organisations with %d sessions, and should list %d", len(all), sessions, count)
	}
	return err
}
