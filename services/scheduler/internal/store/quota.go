package store

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/go-units"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/coppice/coppice/internal/database"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// What sessions take is counted in the same write that changes them, in the hash "used",
// and held against the hash "quotas". Both have a field for each resource and project.

var resources = (&coppicev1.Resources{}).ProtoReflect().Descriptor().Fields()

// counter is a resource's field. The organisation as a whole has no project.
func counter(resource protoreflect.FieldDescriptor, project string) string {
	return fmt.Sprint(resource.Name(), " ", project)
}

// takes is what a session counts as. During a step that is the more of before and after.
func (s *Session) takes() *coppicev1.Resources {
	if s.IsKeeper() {
		return &coppicev1.Resources{Templates: 1}
	}
	now, next := s.GetSize(), s.Record.GetOperation().GetStart().GetSize()
	taken := &coppicev1.Resources{Sessions: 1, DiskBytes: max(now.GetDiskBytes(), next.GetDiskBytes())}
	if state := s.GetState(); state != coppicev1.SessionState_SESSION_STATE_SUSPENDED && state != coppicev1.SessionState_SESSION_STATE_FAILED {
		taken.AwakeSessions, taken.Cpus, taken.MemoryBytes = 1, uint64(max(now.GetCpus(), next.GetCpus())), max(now.GetMemoryBytes(), next.GetMemoryBytes())
	}
	return taken
}

// asksForMore tells a caller's step from one that only brings back what was there.
func (s *Session) asksForMore() bool {
	if op := s.Record.GetOperation(); op != nil {
		return op.GetKind() != recordv1.OperationKind_OPERATION_KIND_RECOVER
	}
	return s.IsKeeper() && !s.Record.GetFiled()
}

// tally is a change in what one session takes.
type tally struct {
	project       string
	before, after *coppicev1.Resources
	limited       bool
}

func (t *Txn) tally(session *Session, after *coppicev1.Resources) {
	t.tallies[session.GetId()] = tally{session.GetProject(), session.took, after, session.asksForMore()}
}

// count adds the tallies to the transaction, once.
func (t *Txn) count() {
	changes, limited := map[string]int64{}, false
	for _, one := range t.tallies {
		limited = limited || one.limited
		for i := range resources.Len() {
			resource := resources.Get(i)
			change := int64(one.after.ProtoReflect().Get(resource).Uint() - one.before.ProtoReflect().Get(resource).Uint())
			if changes[counter(resource, "")] += change; one.project != "" {
				changes[counter(resource, one.project)] += change
			}
		}
	}
	clear(t.tallies)
	for _, field := range slices.Sorted(maps.Keys(changes)) {
		if changes[field] > 0 && limited {
			t.db.Cap(t.db.Key("used"), t.db.Key("quotas"), field, changes[field])
		}
		if changes[field] != 0 {
			t.db.Count(t.db.Key("used"), field, changes[field])
		}
	}
}

func (t *Txn) limit(project string, quota *coppicev1.Resources) {
	for i := range resources.Len() {
		if field, most := counter(resources.Get(i), project), quota.ProtoReflect().Get(resources.Get(i)).Uint(); most > 0 {
			t.db.Do("HSET", t.db.Key("quotas"), field, most)
		} else {
			t.db.Do("HDEL", t.db.Key("quotas"), field)
		}
	}
}

// RequireEmpty has the commit conflict if the organisation has a session or a template.
func (t *Txn) RequireEmpty() { t.requireEmpty("") }

func (t *Txn) requireEmpty(project string) {
	for _, name := range []protoreflect.Name{"sessions", "templates"} {
		t.db.Guard(t.db.Key("used"), counter(resources.ByName(name), project), "")
	}
}

// Used reads what a project takes, or with none the organisation.
func (s *Store) Used(ctx context.Context, org, project string) (*coppicev1.Resources, error) {
	fields, used := make([]string, resources.Len()), &coppicev1.Resources{}
	for i := range fields {
		fields[i] = counter(resources.Get(i), project)
	}
	values, err := s.db.Fields(ctx, database.OrgKey(org, "used"), fields...)
	for i, text := range values {
		count, _ := strconv.ParseUint(text, 10, 64)
		used.ProtoReflect().Set(resources.Get(i), protoreflect.ValueOfUint64(count))
	}
	return used, err
}

func overQuota(over database.OverCap) error {
	name, project, _ := strings.Cut(over.Field, " ")
	whose, who := "the organisation's", "the operator"
	if project != "" {
		whose, who = fmt.Sprintf("the project %s's", project), "an admin"
	}
	most, advice := fmt.Sprint(over.Cap), "delete some"
	name, inBytes := strings.CutSuffix(name, "_bytes")
	if inBytes {
		most = units.BytesSize(float64(over.Cap))
	}
	if slices.Contains([]string{"awake_sessions", "cpus", "memory"}, name) {
		advice = "suspend a session"
	}
	return status.Errorf(codes.ResourceExhausted, "this would pass %s quota of %s, which is %s: %s, or have %s raise it", whose, strings.ReplaceAll(name, "_", " "), most, advice, who)
}
