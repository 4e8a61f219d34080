package store

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/go-units"
	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/coppice/coppice/internal/database"
	recordv1 "github.com/coppice/coppice/proto/coppice/record/v1"
	coppicev1 "github.com/coppice/coppice/proto/coppice/v1"
)

// The transaction that changes a session also updates the counters in the hash "used", and checks
// them against the hash "quotas". Both have a field for each resource and project.

var resources = (&coppicev1.Resources{}).ProtoReflect().Descriptor().Fields()

// counterField names a resource's field. An empty project means the whole organisation.
func counterField(resource protoreflect.FieldDescriptor, project string) string {
	return fmt.Sprint(resource.Name(), " ", project)
}

// resourcesUsed returns what a session counts as. During an operation, that is the larger of its
// sizes before and after.
func (s *Session) resourcesUsed() *coppicev1.Resources {
	now, next := s.GetSize(), s.Record.GetOperation().GetStart().GetSize()
	used := &coppicev1.Resources{Sessions: 1, DiskBytes: max(now.GetDiskBytes(), next.GetDiskBytes())}
	if state := s.GetState(); state != coppicev1.SessionState_SESSION_STATE_SUSPENDED && state != coppicev1.SessionState_SESSION_STATE_FAILED {
		used.AwakeSessions, used.Cpus, used.MemoryBytes = 1, uint64(max(now.GetCpus(), next.GetCpus())), max(now.GetMemoryBytes(), next.GetMemoryBytes())
	}
	return used
}

// subjectToQuota reports whether a quota may refuse this write. A recovery is never refused,
// because it only brings back what was there.
func (s *Session) subjectToQuota() bool {
	op := s.Record.GetOperation()
	return op != nil && op.GetKind() != recordv1.OperationKind_OPERATION_KIND_RECOVER
}

// quotaChange is a change in the resources that one session or template uses.
type quotaChange struct {
	project       string
	before, after *coppicev1.Resources
	limited       bool
}

func (t *Txn) noteQuotaChange(session *Session, after *coppicev1.Resources) {
	t.quotaChanges[session.GetId()] = quotaChange{session.GetProject(), session.storedResources, after, session.subjectToQuota()}
}

// applyQuotaChanges adds the counter updates and quota checks to the transaction. It forgets the
// changes, so that a repeated Commit does not add them twice.
func (t *Txn) applyQuotaChanges() {
	changes, limited := map[string]int64{}, false
	for _, session := range t.quotaChanges {
		limited = limited || session.limited
		for i := range resources.Len() {
			resource := resources.Get(i)
			change := int64(session.after.ProtoReflect().Get(resource).Uint() - session.before.ProtoReflect().Get(resource).Uint())
			if changes[counterField(resource, "")] += change; session.project != "" {
				changes[counterField(resource, session.project)] += change
			}
		}
	}
	clear(t.quotaChanges)
	for _, field := range slices.Sorted(maps.Keys(changes)) {
		if changes[field] > 0 && limited {
			t.db.Cap(t.db.Key("used"), t.db.Key("quotas"), field, changes[field])
		}
		if changes[field] != 0 {
			t.db.Count(t.db.Key("used"), field, changes[field])
		}
	}
}

func (t *Txn) setQuota(project string, quota *coppicev1.Resources) {
	for i := range resources.Len() {
		if field, limit := counterField(resources.Get(i), project), quota.ProtoReflect().Get(resources.Get(i)).Uint(); limit > 0 {
			t.db.Do("HSET", t.db.Key("quotas"), field, limit)
		} else {
			t.db.Do("HDEL", t.db.Key("quotas"), field)
		}
	}
}

// RequireEmpty makes the commit conflict if the organisation has a session or a template.
func (t *Txn) RequireEmpty() { t.requireEmpty("") }

func (t *Txn) requireEmpty(project string) {
	for _, name := range []protoreflect.Name{"sessions", "templates"} {
		t.db.Guard(t.db.Key("used"), counterField(resources.ByName(name), project), "")
	}
}

// Used reads the resources that a project uses. An empty project means the whole organisation.
func (s *Store) Used(ctx context.Context, org, project string) (*coppicev1.Resources, error) {
	return database.Get(ctx, func() (*coppicev1.Resources, error) {
		pipe := s.db.Redis.Pipeline()
		used := ReadUsed(ctx, pipe, org, project)
		_, err := pipe.Exec(ctx)
		return used(), err
	})
}

// ReadUsed is Used as part of a pipeline. Call the result once the pipeline has run.
func ReadUsed(ctx context.Context, pipe redis.Pipeliner, org, project string) func() *coppicev1.Resources {
	fields := make([]string, resources.Len())
	for i := range fields {
		fields[i] = counterField(resources.Get(i), project)
	}
	values := pipe.HMGet(ctx, database.OrgKey(org, "used"), fields...)
	return func() *coppicev1.Resources {
		used := &coppicev1.Resources{}
		for i, value := range values.Val() {
			text, _ := value.(string)
			count, _ := strconv.ParseUint(text, 10, 64)
			used.ProtoReflect().Set(resources.Get(i), protoreflect.ValueOfUint64(count))
		}
		return used
	}
}

func quotaError(over database.CapExceededError) error {
	name, project, _ := strings.Cut(over.Field, " ")
	owner, administrator := "the organisation's", "the operator"
	if project != "" {
		owner, administrator = fmt.Sprintf("the project %s's", project), "an admin"
	}
	limit, advice := fmt.Sprint(over.Cap), "delete some"
	name, inBytes := strings.CutSuffix(name, "_bytes")
	if inBytes {
		limit = units.BytesSize(float64(over.Cap))
	}
	if slices.Contains([]string{"awake_sessions", "cpus", "memory"}, name) {
		advice = "suspend a session"
	}
	return status.Errorf(codes.ResourceExhausted, "this would exceed %s quota of %s, which is %s: %s, or have %s raise it", owner, strings.ReplaceAll(name, "_", " "), limit, advice, administrator)
}
